//! States that change the host itself, run with its real programs in a sandbox.

mod account_functions;
mod accounts;
mod crontabs;
mod host_files;
mod kernel;
mod packages;
mod services;
mod ssh_keys;

use std::ops::Deref;
use std::process::Command;

use brine_harness::{Outcome, Sandbox};
use serde_json::{Value, json};

/// A script that snapshots everything these states can change, except apt's cache of its lists.
const SNAPSHOT: &str = "find /etc /home /srv /var/spool /var/lib/dpkg/status /var/lib/apt \
    -path /home/'*/*/*' -prune -o -printf '%p %T@ %s %u %m\n' | cksum
    systemctl show -p Id,InvocationID,ActiveState,NeedDaemonReload 'app*' 2>/dev/null || true";

/// A masterless minion in its own sandbox.
pub(super) struct Host(Sandbox);

impl Deref for Host {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Host {
    pub(super) fn on(root: Option<Sandbox>) -> Option<Self> {
        let root = root?;
        let settings = "id: web\nroot_dir: /tmp/brine\nfile_roots: {base: [/tmp/salt]}\n";
        root.write("/tmp/brine/minion", settings);
        Some(Self(root))
    }

    fn brine_call(&self, words: &[&str]) -> Command {
        let mut command = self.command(&format!("{}/brine-call", Sandbox::PROGRAMS));
        command.args(["-c", "/tmp/brine", "--local", "--out=json"]).args(words);
        command
    }

    pub(super) fn call(&self, words: &[&str]) -> Outcome {
        Outcome::of(&mut self.brine_call(words))
    }

    #[track_caller]
    pub(super) fn answer(&self, words: &[&str]) -> Value {
        self.call(words).ok().json()["local"].take()
    }

    /// Asserts the result of each call. Its arguments are separated by spaces.
    #[track_caller]
    pub(super) fn assert_answers(&self, table: &[(&str, Value)]) {
        for (call, expected) in table {
            let answer = self.answer(&Vec::from_iter(call.split(' ')));
            assert!(matches_subset(&answer, expected), "{call} gave {answer}, and not {expected}");
        }
    }

    /// Applies a tree, and returns the result of its last state.
    #[track_caller]
    fn apply_tree(&self, sls: &str, test: bool) -> Value {
        self.write("/tmp/salt/case.sls", sls);
        let ended = self.call(&["state.apply", "case", &format!("test={test}")]);
        let all = ended.json()["local"].take();
        let results = all.as_object().unwrap_or_else(|| panic!("{ended:#?}")).values();
        results.max_by_key(|result| result["__run_num__"].as_u64()).unwrap().clone()
    }

    /// `state` is a function and its arguments, as in `pkg.installed name: vim, hold: true`.
    #[track_caller]
    pub(super) fn apply(&self, state: &str, test: bool) -> Value {
        self.apply_tree(&declare("it", state), test)
    }

    /// Asserts that test mode predicts a change without making it, that a real run reports
    /// `changes` and makes the script `proof` succeed, and that a further run changes nothing.
    #[track_caller]
    pub(super) fn assert_converges(&self, state: &str, changes: Value, proof: &str) -> Value {
        let before = self.sh(SNAPSHOT);
        let foreseen = self.apply(state, true);
        assert_eq!(foreseen["result"], Value::Null, "{state}: {foreseen:#}");
        assert_eq!(self.sh(SNAPSHOT), before, "test mode changed something: {state}");
        let done = self.apply(state, false);
        assert!(
            done["result"] == true && matches_subset(&done["changes"], &changes),
            "{state}: {done:#}"
        );
        self.sh(proof);
        self.assert_unchanged(state);
        done
    }

    #[track_caller]
    pub(super) fn assert_unchanged(&self, state: &str) {
        for test in [false, true] {
            let again = self.apply(state, test);
            assert!(again["result"] == true && again["changes"] == json!({}), "{state}: {again:#}");
        }
    }

    /// Asserts that a state fails with this message.
    #[track_caller]
    pub(super) fn assert_fails(&self, state: &str, message: &str) -> Value {
        let done = self.apply(state, false);
        let said = done["comment"].as_str().unwrap().contains(message);
        assert!(done["result"] == false && said, "{state}: expected {message:?}: {done:#}");
        done
    }

    /// Asserts that each state fails with its message and changes nothing.
    #[track_caller]
    pub(super) fn assert_all_fail(&self, table: &[(&str, &str)]) {
        let before = self.sh(SNAPSHOT);
        for (state, message) in table {
            assert_eq!(self.assert_fails(state, message)["changes"], json!({}), "{state}");
        }
        assert_eq!(self.sh(SNAPSHOT), before);
    }
}

/// In YAML's flow style, `[a: 1, b: 2]` is a list of two maps.
fn declare(id: &str, state: &str) -> String {
    let (function, arguments) = state.split_once(' ').unwrap();
    format!("{id}:\n  {function}: [{arguments}]\n")
}

/// Whether `found` equals `expected`, ignoring extra keys in its maps. An empty expected map
/// matches only an empty map.
fn matches_subset(found: &Value, expected: &Value) -> bool {
    match expected.as_object().filter(|map| !map.is_empty()) {
        Some(map) => map
            .iter()
            .all(|(key, it)| found.get(key).is_some_and(|found| matches_subset(found, it))),
        None => found == expected,
    }
}
