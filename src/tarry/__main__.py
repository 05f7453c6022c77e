from tarry._cli.main import main

main()
