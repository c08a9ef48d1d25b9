"""Each row of the table of tasks has all its parts."""

import pytest

import tilewright as tw
import tilewright_runtime
from tilewright.frontend.hugging_face import checkpoints, import_checkpoint
from tilewright_runtime.command.main import VERBS
from tilewright_runtime.tasks.table import TASKS, find_task


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_task_has_a_function_a_command_and_an_importer(task):
    function = getattr(task.module, task.verb)
    assert getattr(tw, task.verb) is getattr(tilewright_runtime, task.verb) is function
    assert task.verb in VERBS and callable(task.module.run_example)
    assert task in import_checkpoint._IMPORTERS and task in checkpoints._CLASSES


def test_the_task_of_a_later_release_is_refused_by_name():
    with pytest.raises(tw.LoadError, match="does not know the task 'painting'; upgrade"):
        find_task("painting")


@pytest.mark.slow
def test_a_file_names_its_task(bert, whisper):
    assert [x.program.manifest.task for x in (bert, whisper)] == ["embedding", "speech"]
