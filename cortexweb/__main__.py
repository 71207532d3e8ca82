from cortexweb.cli import main

main()
