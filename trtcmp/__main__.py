from trtcmp._cli.main import main

main()
