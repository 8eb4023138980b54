"""`python -m jaxswarm`."""

from jaxswarm.cli import main

if __name__ == "__main__":
    main()
