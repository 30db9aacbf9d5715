from gemmsmith.cli import main

main()
