"""The steps that the controller carries out itself. Trouble becomes a Step, never an exception."""
