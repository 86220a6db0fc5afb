from raygpu._driver.settings import Settings as Settings
