"""A package, so that JupyterLab and the event loop of Playwright end with these tests."""
