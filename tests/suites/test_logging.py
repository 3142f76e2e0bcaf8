"""Models that log from `forward`."""

import logging
import sys

from differential import compare_full_graph_with_eager, compare_with_eager, make_tensor


def create_logger(name, handler):
    logger = logging.getLogger(name)
    handler.setFormatter(logging.Formatter("%(levelname)s %(funcName)s:%(lineno)d %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    return logger


@compare_full_graph_with_eager
def test_log_records_preserve_order_line_and_level(jit):
    logger = create_logger("suite.plain", logging.StreamHandler(sys.stdout))

    def log_warning(text):
        logger.warning(text, stacklevel=2)

    @jit
    def step(x, n):
        logger.debug("hidden at first")
        print("between")
        logger.info("step %d of %s", n, x.shape[0])
        log_warning("from a helper")
        return x + 1

    for n in range(4):
        yield step(make_tensor(), n)
    logger.setLevel(logging.DEBUG)
    yield step(make_tensor(), 0)
    logger.setLevel(logging.ERROR)
    yield step(make_tensor(), 0)


@compare_with_eager
def test_user_defined_handler_is_not_deferred(jit):
    messages = []

    class Collector(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())

    logger = create_logger("suite.collected", logging.NullHandler())

    @jit
    def step(x):
        logger.info("once more")
        return x * len(messages)

    yield step(make_tensor()), step(make_tensor())
    logger.addHandler(Collector())
    yield step(make_tensor()), step(make_tensor())


@compare_with_eager
def test_user_defined_stream_and_formatter_are_not_deferred(jit):
    messages = []

    class Stream:
        def write(self, text):
            messages.append(text)

    class Formatter(logging.Formatter):
        def format(self, record):
            messages.append(record.msg)
            return ""

    logger = create_logger("suite.parts", handler := logging.StreamHandler(Stream()))
    step = jit(lambda x: logger.info("once more") or x * len(messages))
    yield step(make_tensor())
    handler.stream, handler.formatter = sys.stdout, Formatter()
    yield step(make_tensor())
