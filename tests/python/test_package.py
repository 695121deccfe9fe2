"""The Python package, with the `ringwright` command on the path."""

import _ctypes
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import ringwright

SCENARIO = {
    "cluster": {"preset": "dgx-h100", "nodes": 2},
    "library": "nccl",
    "workload": [{"all_reduce": {"size": "64MiB"}}],
}
RANK = str(Path(__file__).with_name("rank.py"))


def command(*arguments):
    return subprocess.run(["ringwright", *arguments], capture_output=True, text=True, check=False)


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def file(self, name, text):
        path = self.folder / name
        path.write_text(text, encoding="utf-8")
        return path

    def start(self, *arguments):
        variables = {"RINGWRIGHT_BACKEND": "host", "NCCL_SOCKET_IFNAME": "=lo"}
        variables |= {"TMPDIR": str(self.folder), "RINGWRIGHT_SOCKET_DIR": str(self.folder)}
        pipes = {name: subprocess.PIPE for name in ["stdout", "stderr"]}
        process = subprocess.Popen(
            [sys.executable, *arguments], env=os.environ | variables, text=True, **pipes
        )
        self.addCleanup(process.kill)
        return process

    def python(self, code):
        """What the code prints, or else the last line of its error."""
        output, error = self.start("-c", f"import ringwright\n{code}").communicate(timeout=60)
        return (error or output).splitlines()[-1]


class Queries(InFolder):
    def test_a_report_has_the_json_and_the_text_of_the_command(self):
        report = ringwright.simulate("two-nodes", set={"cluster.nodes": 4})
        arguments = ["sim", "two-nodes", "--set", "cluster.nodes=4"]
        self.assertEqual(report, json.loads(command(*arguments, "--json").stdout))
        self.assertEqual(str(report), command(*arguments).stdout)
        self.assertEqual(str(pickle.loads(pickle.dumps(report))), str(report))

    def test_a_dict_and_its_file_give_the_same_time(self):
        path = self.file("-a b.yaml", json.dumps(SCENARIO))
        times = {ringwright.simulate(each)["time_us"] for each in [SCENARIO, path, str(path)]}
        self.assertEqual(len(times), 1)

    def test_a_sweep_is_flat_and_keeps_its_values(self):
        networks = [{"speed": "100Gb/s", "nics_per_node": 4}, {"speed": "400Gb/s"}]
        rows = ringwright.sweep(
            SCENARIO, {"cluster.nodes": range(2, 4), "cluster.network": networks}
        )
        points = [(row["cluster.nodes"], row["cluster.network"]) for row in rows]
        self.assertEqual(points, [(nodes, each) for nodes in [2, 3] for each in networks])
        alone = ringwright.simulate(
            SCENARIO, set={"cluster.nodes": 3, "cluster.network": networks[0]}
        )
        self.assertEqual(rows[2]["time_us"], alone["time_us"])
        self.assertEqual(rows[2]["memory.peak_bytes"], alone["memory"]["peak_bytes"])
        levels = ringwright.sweep("llama-training", {"training.zero": ["fsdp"]})
        self.assertEqual(levels[0]["training.zero"], "fsdp")
        with self.assertRaisesRegex(ringwright.Error, "a list of values for `library`"):
            ringwright.sweep(SCENARIO, {"library": "nccl"})

    def test_bad_input_has_its_cause_and_its_line(self):
        path = self.file("job.yaml", "library: nccl\ncluster: { preset: dgx-h100, nodez: 2 }\n")
        with self.assertRaises(ringwright.Error) as raised:
            ringwright.simulate(path)
        error = raised.exception
        self.assertEqual((error.file, error.line), (str(path), 2))
        self.assertEqual(error.cause, "unknown key `nodez`; did you mean `nodes`?")
        with self.assertRaisesRegex(ringwright.Error, "^in `workload.all_reduce.size`: "):
            ringwright.simulate({**SCENARIO, "workload": [{"all_reduce": {"size": "large"}}]})

    def test_a_failed_job_is_a_result_and_its_recording_has_the_diagnosis(self):
        steps = [{"only": {"ranks": [0, 1, 3], "steps": SCENARIO["workload"]}}]
        hang = {"cluster": {"gpu": "h100", "gpus_per_node": 4}, "workload": steps}
        self.assertEqual(ringwright.simulate(hang)["outcome"], "hang")
        recording = self.folder / "hang.rec"
        command("sim", self.file("hang.yaml", json.dumps(hang)), "--record", recording)
        self.assertEqual(ringwright.diagnose(recording)["diagnosis"]["ranks"], [2])

    def test_compare_tells_a_slow_cluster_from_a_healthy_one(self):
        path = self.file("cluster.yaml", json.dumps(SCENARIO))
        for link_rate, is_healthy in [("400GB/s", True), ("100GB/s", False)]:
            flags = ["--scenario", path, "--sizes", "1M,1G", f"--set=cluster.link_rate={link_rate}"]
            log = self.file("log", command("bench", "all_reduce", *flags).stdout)
            self.assertEqual(ringwright.compare(log, SCENARIO)["healthy"], is_healthy)

    def test_compare_takes_a_log_for_the_vendors_and_warns_of_another_gpu(self):
        path = self.file("cluster.yaml", json.dumps(SCENARIO))
        table = command("bench", "all_reduce", "--scenario", path, "--sizes", "1M,1G").stdout
        rank = "#  Rank {0} Group 0 Pid 1 on node{1} device 0 [0x07] NVIDIA A100-SXM4-80GB\n"
        log = self.file("log", "".join(rank.format(each, each // 8) for each in range(16)) + table)
        verdict = ringwright.compare(log, {"cluster": SCENARIO["cluster"]})
        self.assertTrue(verdict["library"].startswith("nccl"))
        self.assertIn("the log is of a100", "".join(verdict["warnings"]))

    def test_a_server_that_cannot_run_is_told_what_would_help(self):
        plan = ringwright.plan("llama-serving", set={"expect.max_tpot": "1ms"})
        self.assertIn("max_tpot is 1 ms, but", plan["nearest"])
        report = ringwright.simulate("llama-serving", set={"inference.tp": 1})
        self.assertIn("With `tp: 2` the weights take", "".join(report["failure"]["remedies"]))

    def test_a_plan_keeps_what_is_pinned(self):
        plan = ringwright.plan("llama-serving", pin="tp")
        self.assertEqual({layout["tp"] for layout in plan["layouts"]}, {4})
        self.assertIn("<pre>Serving on", plan._repr_html_())

    def test_a_notebook_gets_the_page_with_names_as_text(self):
        steps = [{"alloc": {"name": '"><script>', "size": "1GiB"}}, *SCENARIO["workload"]]
        page = ringwright.simulate({**SCENARIO, "workload": steps})._repr_html_()
        self.assertIn("&lt;svg", page)
        self.assertIn("&amp;lt;script", page)
        self.assertEqual(page.count("<"), 2)

    def test_ctrl_c_ends_the_command_too(self):
        code = "import signal; signal.signal(2, signal.default_int_handler); import ringwright;"
        process = self.start("-c", code + "ringwright.simulate('slow-nic', fidelity='exact')")
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while not (child := children.read_text().strip()):
            self.assertIsNone(process.poll())
            time.sleep(0.01)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        self.assertIn("KeyboardInterrupt", process.communicate(timeout=60)[1])
        self.assertFalse(Path(f"/proc/{child}").exists())


class InProcess(InFolder):
    def test_two_activated_processes_reduce_and_leave_nothing_behind(self):
        ranks = [self.start(RANK, str(rank), self.folder / "id") for rank in range(2)]
        self.assertEqual([each.communicate(timeout=60) for each in ranks], [("3.0\n", "")] * 2)
        self.assertEqual(list(self.folder.glob("ringwright-exec-*")), [])

    def test_activate_says_when_another_library_has_come_first(self):
        other = shutil.copy(_ctypes.__file__, self.folder / "libnccl.so.2")
        error = self.python(f"import ctypes; ctypes.CDLL({str(other)!r}); ringwright.activate()")
        self.assertIn(f"it is too late to replace {other}", error)

    def test_watch_names_a_plugin_that_loads_and_a_folder_that_exists(self):
        code = """import ctypes, os
ringwright.watch()
ringwright.watch()
plugin = ctypes.CDLL(os.environ["NCCL_PROFILER_PLUGIN"])
print(hasattr(plugin, "ncclProfiler_v5"), os.path.isdir(os.environ["RINGWRIGHT_WATCH_DIR"]))"""
        self.assertEqual(self.python(code), "True True")
        self.assertEqual(list(self.folder.glob("*/job-*")), [])

    def test_watch_says_when_a_group_has_come_first(self):
        code = """import sys, unittest.mock
sys.modules["torch.distributed"] = unittest.mock.Mock()
ringwright.watch()"""
        self.assertIn("it is too late to watch", self.python(code))

    def test_the_two_exclude_each_other(self):
        self.assertIn("without watch()", self.python("ringwright.activate(); ringwright.watch()"))
        self.assertIn("cannot also", self.python("ringwright.watch(); ringwright.activate()"))
