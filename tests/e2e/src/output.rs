//! The output of `brine`, on a terminal and in a pipe.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};

use brine_harness::Fleet;
use nix::libc;
use serde_json::json;

/// A client whose stdout and stderr go to a pseudo-terminal.
struct Terminal {
    screen: File,
    shown: Vec<u8>,
    client: Child,
}

impl Terminal {
    fn run(mut command: Command) -> Self {
        let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let (mut screen, mut line) = (0, 0);
        #[allow(unsafe_code)]
        // SAFETY: the pointers are valid or may be null, and nothing else owns the new descriptors.
        let (screen, line) = unsafe {
            assert_eq!(libc::openpty(&mut screen, &mut line, null_mut(), null(), &size), 0);
            for descriptor in [screen, line] {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            (File::from_raw_fd(screen), File::from_raw_fd(line))
        };
        command.env("TERM", "xterm").stdout(line.try_clone().unwrap()).stderr(line);
        Self { screen, shown: Vec::new(), client: command.spawn().unwrap() }
    }

    /// Waits until the output contains `text`, and returns all of it.
    #[track_caller]
    fn wait_for(&mut self, text: &str) -> String {
        loop {
            let shown = String::from_utf8_lossy(&self.shown).into_owned();
            if shown.contains(text) {
                return shown;
            }
            let mut piece = [0; 4096];
            let len = self.screen.read(&mut piece).unwrap_or(0);
            assert!(len > 0, "the client ended without showing {text:?}: {shown:?}");
            self.shown.extend(&piece[..len]);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.client.kill();
        let _ = self.client.wait();
    }
}

#[test]
fn a_terminal_gets_colour_unless_no_color_is_set_and_sees_the_progress_of_a_slow_job() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minions = ["a", "b"].map(|id| fleet.minion(id, &[&master], json!({})));
    let brine = |arguments: &[&str], no_color: &str| {
        let mut command = master.command("brine");
        command.args(arguments).env("NO_COLOR", no_color);
        Terminal::run(command)
    };
    assert!(brine(&["a", "test.ping"], "").wait_for("True").contains("\x1b[0;"));
    let plain = brine(&["a", "test.ping"], "1").wait_for("True\r\n");
    assert!(!plain.contains("\x1b[0;"), "{plain:?}");

    // The first minion creates the directory, and the other one waits.
    let first = fleet.dir().join("first");
    let race = format!("mkdir {0} || while [ -e {0} ]; do sleep 0.1; done", first.display());
    brine(&["*", "cmd.run", &race, "timeout=60"], "").wait_for("1/2 answered");
}

#[test]
fn text_from_a_minion_cannot_control_the_terminal_in_any_format() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({}));
    let hostile = r#"{"k\e]0;title\a": ["\e[2J", "a\rb", "\u009b1m"]}"#;
    let value = json!({"a": {"k\x1b]0;title\x07": ["\x1b[2J", "a\rb", "\u{9b}1m"]}});
    let ran = master.brine(&["--show-jid", "--static", "--out=json", "a", "test.echo", hostile]);
    assert_eq!(ran.json(), value);
    let jid = ran.stderr.trim().strip_prefix("jid: ").unwrap();
    for format in ["nested", "json", "yaml", "txt"].map(|name| format!("--out={name}")) {
        for shown in [
            master.brine(&[&format, "a", "test.echo", hostile]),
            master.run(&[&format, "jobs.lookup_jid", jid]),
            master.run(&[&format, "jobs.list_job", jid]),
        ] {
            let shown = shown.ok().stdout;
            assert!(shown.contains("title"), "{shown:?}");
            assert!(!shown.contains(['\x1b', '\x07', '\r', '\u{9b}']), "{shown:?}");
        }
    }
}

#[test]
fn out_indent_lays_out_json() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({}));
    let shown = |flags: &[&str]| master.brine(&[flags, &["a", "test.ping"]].concat()).ok().stdout;
    assert_eq!(shown(&["--out=json"]), "{\n    \"a\": true\n}\n");
    assert_eq!(shown(&["--out=json", "--out-indent=1"]), "{\n \"a\": true\n}\n");
    assert_eq!(shown(&["--out=json", "--out-indent", "-1"]), "{\"a\": true}\n");
}
