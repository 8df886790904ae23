"""HTCondor: a script and a submit file for each step, and a DAG if one waits for another.

No path or argument enters the submit language, which would expand macros in it. They are all in the script,
and the submit files name their neighbours only.
"""

import re
import shlex
from pathlib import Path

from bdgcnn.cluster.programs import call
from bdgcnn.cluster.scheduler import Scheduler
from bdgcnn.errors import InputError
from bdgcnn.progress import log

# A pool's own default is often too little to import torch.
MEGABYTES_PER_PROCESS = 4096
_OWN_COMMANDS = ("executable", "arguments", "initialdir", "batch_name", "on_exit_remove", "queue", "task")


class Condor(Scheduler):
    cancel_program = "condor_rm"

    def check(self, folder: Path) -> None:
        # The folder is the one path that HTCondor finds by itself, and then expands.
        if not str(folder).isprintable() or re.search(r"\$(\$|\w*\()", str(folder)):
            raise InputError(
                f"HTCondor cannot work in {str(folder)!r}, which holds $(, $$ or a control character. "
                "Choose another place with --job-folder."
            )
        for directive in self.resources.directives:
            if not (match := re.fullmatch(r"(\+?[\w.]+) *=.*", directive)):
                raise InputError(
                    f"--directive takes one submit command, such as accounting_group=tau, not {directive!r}."
                )
            if match[1].lower() in _OWN_COMMANDS:
                raise InputError(f"--directive {match[1]}: submit sets this. See its options with --help.")
        for text in (*self.resources.directives, self.resources.requirements or ""):
            if text.rstrip().endswith("\\"):
                raise InputError(f"HTCondor would join the next line to {text!r}. Remove the last backslash.")

    @property
    def is_dag(self) -> bool:
        return len(self.steps) > 1

    def files(self, folder: Path) -> dict[str, str]:
        files = {}
        for step in self.steps:
            asked = self.resources_of(step)
            memory = asked.megabytes or MEGABYTES_PER_PROCESS * asked.processes
            files[f"{step.name}.sh"] = self.render("condor.sh", folder, step)
            files[f"{step.name}.sub"] = self.render(
                "condor.sub", folder, step, memory=memory, dag=self.is_dag
            )
        if self.is_dag:
            files["job.dag"] = self.render("condor.dag", folder, self.steps[0], last=self.steps[1])
        return files

    def _submit_command(self) -> list[str]:
        if self.is_dag:
            return ["condor_submit_dag", "-force", "-batch-name", self.name, "job.dag"]
        return ["condor_submit", f"{self.steps[0].name}.sub"]

    def by_hand(self, folder: Path) -> str:
        command = shlex.join(self._submit_command())
        return command if folder == Path() else f"cd {shlex.quote(str(folder))} && {command}"

    def queued(self) -> list[str]:
        unfinished = f'JobBatchName == "{self.name}" && JobStatus != 3 && JobStatus != 4'
        words = ["condor_q", "-constraint", unfinished, "-autoformat", "ClusterId"]
        return sorted(set(call(words, "Nothing was submitted.").split()))

    def send(self, folder: Path) -> None:
        answer = call(self._submit_command(), f"Change the options, or edit the files in {folder}.", folder)
        for line in re.findall(r".*submitted to cluster.*", answer):
            log.info("%s", line)
