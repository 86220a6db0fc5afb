from raygpu._driver.start import init as init
