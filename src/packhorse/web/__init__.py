"""The dashboard: plain files for a browser, which speak to the API like any other client."""
