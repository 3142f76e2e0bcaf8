"""Graph breaks inside a loop over a list, as in a detector's postprocessing."""

from differential import assert_matches_eager, compare_with_eager, make_tensor


def test_break_in_loop_over_list_is_counted_once():
    def scenario(jit):
        @jit
        def detect(x):
            results = []
            for scale in [x]:
                results.append((scale * 2).numpy())
            return results

        yield detect(make_tensor())

    assert assert_matches_eager(scenario).graph_breaks == 1


@compare_with_eager
def test_list_iterator_resumes_after_list_is_resized(jit):
    @jit
    def iterate_lists(x, preexisting):
        visited, local = [], [1, 2, 3]
        for items in (local, preexisting):
            for item in items:
                if item == 1:
                    items.append(7)
                if item == 3 and x.sum() < 0:
                    items.pop()
                visited.append(item)
        rest = iter(local)
        local.append(rest)
        return visited, next(rest), rest, x + 1

    for x in (make_tensor(), make_tensor(1), make_tensor()):
        visited, first, rest, _ = iterate_lists(x, [3, 1, 3])
        yield visited, first, list(rest)[:-1]
