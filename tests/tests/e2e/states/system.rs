//! The states that change the host itself, with its real programs, in a throwaway root.

mod accounts;
mod packages;
mod services;

use std::ops::Deref;
use std::process::Command;

use brine_tests::harness::{Outcome, Throwaway};
use serde_json::{Value, json};

/// Everything that these states can change. apt's cache of its own lists is left out.
const SNAPSHOT: &str = "find /etc /home /srv /var/spool /var/lib/dpkg/status /var/lib/apt \
    -path /home/'*/*/*' -prune -o -printf '%p %T@ %s %u %m\n' | cksum
    systemctl show -p Id,InvocationID,ActiveState,NeedDaemonReload 'app*' 2>/dev/null || true";

/// A masterless minion on a host of its own.
pub(super) struct Host(Throwaway);

impl Deref for Host {
    type Target = Throwaway;

    fn deref(&self) -> &Throwaway {
        &self.0
    }
}

impl Host {
    pub(super) fn on(root: Option<Throwaway>) -> Option<Self> {
        let root = root?;
        let settings = "id: web\nroot_dir: /tmp/brine\nfile_roots: {base: [/tmp/salt]}\n";
        root.write("/tmp/brine/minion", settings);
        Some(Self(root))
    }

    fn brine_call(&self, words: &[&str]) -> Command {
        let mut command = self.command(&format!("{}/brine-call", Throwaway::PROGRAMS));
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

    /// Asserts the answer of each call, whose words are divided by spaces.
    #[track_caller]
    pub(super) fn answers(&self, table: &[(&str, Value)]) {
        for (call, expected) in table {
            let answer = self.answer(&Vec::from_iter(call.split(' ')));
            assert!(holds(&answer, expected), "{call} gave {answer}, and not {expected}");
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

    /// Asserts that test mode foresees a change and makes none, that a run reports `changes` and
    /// makes the script `proof` succeed, and that nothing is left to do afterwards.
    #[track_caller]
    pub(super) fn converges(&self, state: &str, changes: Value, proof: &str) -> Value {
        let before = self.sh(SNAPSHOT);
        let foreseen = self.apply(state, true);
        assert_eq!(foreseen["result"], Value::Null, "{state}: {foreseen:#}");
        assert_eq!(self.sh(SNAPSHOT), before, "test mode changed something: {state}");
        let done = self.apply(state, false);
        assert!(done["result"] == true && holds(&done["changes"], &changes), "{state}: {done:#}");
        self.sh(proof);
        self.is_settled(state);
        done
    }

    #[track_caller]
    pub(super) fn is_settled(&self, state: &str) {
        for test in [false, true] {
            let again = self.apply(state, test);
            assert!(again["result"] == true && again["changes"] == json!({}), "{state}: {again:#}");
        }
    }

    /// Asserts that a state fails and says why.
    #[track_caller]
    pub(super) fn fails(&self, state: &str, saying: &str) -> Value {
        let done = self.apply(state, false);
        let said = done["comment"].as_str().unwrap().contains(saying);
        assert!(done["result"] == false && said, "{state}: expected {saying:?}: {done:#}");
        done
    }

    /// Asserts that of each state, and that none has changed anything.
    #[track_caller]
    pub(super) fn refuses(&self, table: &[(&str, &str)]) {
        let before = self.sh(SNAPSHOT);
        for (state, saying) in table {
            assert_eq!(self.fails(state, saying)["changes"], json!({}), "{state}");
        }
        assert_eq!(self.sh(SNAPSHOT), before);
    }
}

/// In YAML's flow style, `[a: 1, b: 2]` is a list of two maps.
fn declare(id: &str, state: &str) -> String {
    let (function, arguments) = state.split_once(' ').unwrap();
    format!("{id}:\n  {function}: [{arguments}]\n")
}

/// Whether `found` is `expected`, but for further keys in its maps. An empty map is only itself.
fn holds(found: &Value, expected: &Value) -> bool {
    match expected.as_object().filter(|map| !map.is_empty()) {
        Some(map) => {
            map.iter().all(|(key, it)| found.get(key).is_some_and(|found| holds(found, it)))
        }
        None => found == expected,
    }
}
