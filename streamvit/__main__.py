from streamvit.cli import main

main()
