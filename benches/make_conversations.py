#!/usr/bin/env python3
"""Prints made-up chats as JSON Lines, for `mkml bench --conversations`.

Each has 100 tokens of memory, messages of 10 to 30, and replies of 30 to 64. It needs only Python's own library.
"""

import argparse
import json
import random
import string

# Each is one token to any usual tokenizer.
WORDS = ["the", "light", "and", "sea", "was", "old", "house", "we", "night", "come", "to", "see", "her", "long", "way"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--letters", action="store_true", help="for --random-weights, to which a letter is a token")
    parser.add_argument("--opening", type=int, default=0, metavar="TOKENS", help="of history before the first turn")
    args = parser.parse_args()
    rng = random.Random(1)

    def text(fewest: int, most: int) -> str:
        tokens = rng.choices(string.ascii_lowercase if args.letters else WORDS, k=rng.randint(fewest, most))
        return ("" if args.letters else " ").join(tokens)

    for _ in range(args.count):
        # The user's own messages in a row are one turn.
        history = [{"sender": "You", "message": text(30, 30)} for _ in range(0, args.opening, 30)]
        for _ in range(args.turns):
            history += [{"sender": "You", "message": text(10, 30)}, {"sender": "Bot", "message": text(30, 64)}]
        print(json.dumps({"bot_name": "Bot", "user_name": "You", "memory": text(100, 100), "chat_history": history}))


if __name__ == "__main__":
    main()
