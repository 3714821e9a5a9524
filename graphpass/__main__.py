from graphpass.cli import main

main()
