"""`accelerate launch evaluate.py --help` lists the flags."""

from lockstep.evaluate import main

if __name__ == "__main__":
    main()
