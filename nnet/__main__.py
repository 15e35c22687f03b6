"""`python -m nnet PROGRAM ...`"""

from nnet.cli.main import main

if __name__ == "__main__":
    main()
