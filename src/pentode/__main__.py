from pentode.cli import main

main()
