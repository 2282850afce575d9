"""`accelerate launch train.py --help` lists the flags."""

from lockstep.train import main

if __name__ == "__main__":
    main()
