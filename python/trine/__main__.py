from trine._cli import main

main()
