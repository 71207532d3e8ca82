#!/usr/bin/env python
from cortexweb.cli import main

if __name__ == "__main__":
    main()
