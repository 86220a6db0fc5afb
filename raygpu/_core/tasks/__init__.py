"""The driver's decisions on plain tasks, actors and placement groups. Ray queues, places and retries them."""
