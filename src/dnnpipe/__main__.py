from dnnpipe.cli import main

main()
