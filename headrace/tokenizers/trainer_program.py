"""The program in which SentencePiece trains. It imports nothing of Headrace, so that it starts at once.

Its argument is the settings as JSON, and its input a line of JSON for each sentence. Its output is the model.
"""

import json
import signal
import sys

import sentencepiece

REFUSED = 3  # as an exit code: the output is SentencePiece's reason


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if its parent is killed, its next line of log ends it
    for stop in (signal.SIGINT, signal.SIGTERM):  # they cancel the run, which must not see a failure first
        signal.signal(stop, signal.SIG_IGN)
    settings, sentences = json.loads(sys.argv[1]), map(json.loads, sys.stdin.buffer)
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=sentences, model_writer=sys.stdout.buffer, **settings
        )
    except RuntimeError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
