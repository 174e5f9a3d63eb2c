"""One file for each model family, and what several of them share. `audit.twins.registry` lists them."""
