//! The demo and the benchmark, at small sizes.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use brine_harness::{Fleet, Outcome, program, require, spawn_tied, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A directory for a test's files, with a subdirectory for the program's temporary files.
struct Fixture(Fleet);

impl Fixture {
    fn new() -> Self {
        // The build replaces the demo's binary, so it must finish before the demo runs.
        program("brine");
        let fixture = Self(Fleet::new());
        fs::create_dir(fixture.0.dir().join("tmp")).unwrap();
        fixture
    }

    fn command(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.0.dir()).env("TMPDIR", self.0.dir().join("tmp"));
        command
    }

    fn demo(&self, arguments: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_brine-demo"), arguments)
    }

    /// Starts the demo in its own process group, as a shell does, and waits until it prints `text`.
    fn demo_until(&self, text: &str) -> Child {
        let screen = File::create(self.0.dir().join("screen")).unwrap();
        let mut demo = self.demo(&["--resources", "2000"]);
        demo.stdout(screen.try_clone().unwrap()).stderr(screen).process_group(0);
        let mut demo = spawn_tied(demo);
        wait_until(text, || {
            assert!(demo.try_wait().unwrap().is_none(), "{}", self.screen());
            self.screen().contains(text)
        });
        demo
    }

    fn screen(&self) -> String {
        fs::read_to_string(self.0.dir().join("screen")).unwrap()
    }

    /// The command lines of the processes that use the directory.
    fn processes(&self) -> Vec<String> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let lines =
            entries.filter_map(|entry| fs::read_to_string(entry.path().join("cmdline")).ok());
        lines.filter(|line| line.contains(self.0.dir().to_str().unwrap())).collect()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(fs::read_dir(self.0.dir().join("tmp")).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "slow"]
fn the_demo_runs_its_tour_and_suggests_commands_that_work_until_ctrl_c() {
    let fixture = Fixture::new();
    let mut demo = fixture.demo_until("Ctrl-C stops");
    let screen = fixture.screen();
    assert!(screen.contains("m3 had all 2000") && screen.contains("- vm-000"), "{screen}");
    assert_eq!(screen.matches("  demo/deployed\t").count(), 3, "{screen}");
    assert!(screen.contains("  web1/") || screen.contains("neither dpkg nor rpm"), "{screen}");

    let (_, offered) = screen.split_once("another terminal\n").unwrap();
    let lines = offered.lines().take_while(|line| !line.is_empty());
    let outputs =
        lines.map(|line| Outcome::of(&mut fixture.command("sh", &["-c", line])).ok().stdout);
    let outputs = Vec::from_iter(outputs);
    assert!(outputs.iter().all(|output| !output.is_empty()), "{outputs:?}");
    assert!(outputs.last().unwrap().contains("demo/hello"), "{outputs:?}");

    assert_eq!(fixture.processes().len(), 6);
    kill(Pid::from_raw(-(demo.id() as i32)), Signal::SIGINT).unwrap();
    wait_for("the demo to end", || demo.try_wait().unwrap());
    fixture.assert_nothing_is_left();
}

#[test]
#[ignore = "slow"]
fn a_signal_in_the_middle_of_the_demo_leaves_nothing() {
    let moments = [
        (Signal::SIGINT, "Three masters"),
        (Signal::SIGTERM, "packages"),
        (Signal::SIGHUP, "Made up"),
    ];
    for (signal, moment) in moments {
        let fixture = Fixture::new();
        let mut demo = fixture.demo_until(moment);
        kill(Pid::from_raw(demo.id() as i32), signal).unwrap();
        let status = wait_for("the demo to end", || demo.try_wait().unwrap());
        assert_eq!(status.code(), Some(128 + signal as i32));
        fixture.assert_nothing_is_left();
    }
}

#[test]
#[ignore = "slow"]
fn the_demo_targets_the_users_own_file() {
    let fixture = Fixture::new();
    fixture.0.write("my hosts.csv", "Host;Site\na;it's [1]*\nb;it's [1]*\nc;it's 1\nd;it's [1]*\n");
    let mut demo = fixture.demo(&["my hosts.csv", "--id-field", "host", "--exit"]);
    let screen = Outcome::of(&mut demo).ok().stdout;
    assert!(screen.contains(r"-G 'Site:it'\''s [[]1][*]' --preview-target"), "{screen}");
    assert!(screen.contains("  - a\n  - b\n  - d\n  ("), "{screen}");
    fixture.assert_nothing_is_left();
}

#[test]
#[ignore = "slow"]
fn the_demo_shows_the_sources_error_for_a_bad_file() {
    let fixture = Fixture::new();
    fixture.0.write("bad.jsonl", "{\"id\": \"a\"}\n{\"id\": \n");
    let outcome = Outcome::of(&mut fixture.demo(&["bad.jsonl"])).fails(1, "bad.jsonl: line 2");
    assert!(!outcome.stderr.contains("panic"), "{outcome:#?}");
    fixture.assert_nothing_is_left();
}

#[test]
#[ignore = "slow"]
fn the_benchmark_gets_right_answers_in_every_group() {
    let fixture = Fixture::new();
    let arguments = ["--small", "--chart", "chart.svg"];
    let mut bench = fixture.command(env!("CARGO_BIN_EXE_brine-bench"), &arguments);
    let report = Outcome::of(bench.env_remove("BRINE_BENCH_SALT")).ok().stdout;
    assert_eq!(report.matches("\n## ").count(), 15, "{report}");
    assert!(report.contains("Salt is left out"), "{report}");
    fixture.assert_nothing_is_left();
    require!(!report.contains("SQLite is left out"), "sqlite3");
    assert!(report.contains("| Among 4,000, target a rack ("), "{report}");
    let chart = fs::read_to_string(fixture.0.dir().join("chart.svg")).unwrap();
    assert!(chart.contains("Time, beside SQLite") && !chart.contains("NaN"), "{chart}");
}
