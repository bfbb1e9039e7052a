import io
import signal
import subprocess
import sys

import psutil
import pytest
import sentencepiece

from headrace.errors import HeadraceError
from headrace.meter import listening
from headrace.tokenizers import trainer_program
from headrace.tokenizers.trainer_process import train_apart
from tests.support import corpus
from tests.support.meters import heard, moves_to_its_end

TEXTS = [*corpus.documents(400), *corpus.noise(20), 'a "line"\nbreak\u2028and\0more\\']
SETTINGS = {"vocab_size": 1200, "model_type": "unigram", "byte_fallback": True, "num_threads": 16}
CHARS = sum(map(len, TEXTS))


def trainers():
    children = psutil.Process().children()
    return [each for each in children if "trainer_program" in " ".join(each.as_dict(["cmdline"], [])["cmdline"])]


@pytest.mark.parametrize(("algorithm", "step"), [("unigram", "pruning pieces"), ("bpe", "merging pieces")])
def test_the_model_is_the_library_s_own_and_its_log_gives_the_progress(algorithm, step, capfd):
    settings = SETTINGS | {"model_type": algorithm}
    with heard() as steps:
        model = train_apart(TEXTS, CHARS, settings)
    assert capfd.readouterr() == ("", "")
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(TEXTS), model_writer=(theirs := io.BytesIO()), minloglevel=2, **settings
    )
    assert model == theirs.getvalue()
    assert [*steps] == ["finding pieces", step] and steps["finding pieces"][0].usual_rate
    last_logged = steps[step][-2]
    assert moves_to_its_end(steps[step]) and 0 <= last_logged.total - last_logged.done <= {"unigram": 1}.get(
        algorithm, 100
    )


def test_a_trainer_that_is_killed_gives_the_likely_cause():
    def kill(_):
        for each in trainers():
            each.kill()

    with listening(kill), pytest.raises(HeadraceError, match=r"lack of memory\. Lower max_corpus_chars"):
        train_apart(TEXTS * 5, CHARS * 5, SETTINGS)


def test_signals_to_the_whole_group_are_left_to_the_parent():
    def signal_the_trainer(reached):
        for each in trainers() if reached.unit == "rounds" else ():
            each.send_signal(signal.SIGINT)
            each.terminate()

    with listening(signal_the_trainer):
        assert train_apart(TEXTS, CHARS, SETTINGS) == train_apart(TEXTS, CHARS, SETTINGS)


def test_an_interrupt_ends_the_trainer_at_once():
    def interrupt(_):
        if found := trainers():
            found[0].suspend()  # so that waiting for it would never end
            raise KeyboardInterrupt

    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        train_apart(TEXTS * 5, CHARS * 5, SETTINGS)
    assert not trainers()


def test_the_trainer_ends_at_its_next_line_of_log_once_nobody_reads_it():
    command = [sys.executable, "-P", trainer_program.__file__, '{"vocab_size": 300}']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        process.stderr.close()  # as when its parent is killed
        process.stdin.write(b'"Some text."\n')
        process.stdin.close()
        assert process.wait() == -signal.SIGPIPE
