//! A fixture for state tests: a minion with a state tree, a pillar and a work directory.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Fleet, Master, Minion, Outcome};

/// The pillar always has `root`, the path of the work directory. `@ROOT@` in state files is
/// replaced by that path too.
pub struct Site {
    pub minion: Minion,
    pub master: Option<Master>,
    /// The work directory.
    pub root: PathBuf,
    pub fleet: Fleet,
}

/// The result of a state run.
#[derive(Debug)]
pub struct StateRun {
    pub outcome: Outcome,
    /// The state results in run order, each with its key added as `tag`.
    pub results: Vec<Value>,
}

/// Replaces the contents of `root` with exactly these files.
pub fn write_tree(
    root: &Path,
    files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]>)>,
) {
    let _ = fs::remove_dir_all(root);
    fs::create_dir_all(root).expect("the directory is created");
    for (path, text) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(root)).expect("the directory is created");
        fs::write(path, text).expect("the file is written");
    }
}

impl Site {
    pub const ID: &str = "web01.example.test";

    /// A site whose calls use `--local`.
    pub fn masterless() -> Self {
        Self::new(false)
    }

    /// A site whose master serves the state tree and the pillar. The minion daemon is not started.
    pub fn with_master() -> Self {
        Self::new(true)
    }

    fn new(has_master: bool) -> Self {
        let fleet = Fleet::new();
        let [states, pillar, root] =
            ["states", "pillar", "work"].map(|name| fleet.dir().join(name));
        let roots = json!({"file_roots": {"base": [states]}, "pillar_roots": {"base": [pillar]}});
        let master = has_master.then(|| fleet.master("m1", roots.clone()));
        let settings = if has_master { json!({}) } else { roots };
        let minion = fleet.prepare_minion(Self::ID, &Vec::from_iter(&master), settings);
        let site = Self { minion, master, root, fleet };
        site.set_files(&[]);
        site.set_pillar(&json!({}));
        write_tree(&site.root, [("", ""); 0]);
        site
    }

    /// Replaces the state tree with exactly these files.
    pub fn set_files(&self, files: &[(&str, &str)]) {
        let root = self.root.to_string_lossy();
        write_tree(
            &self.fleet.dir().join("states"),
            files.iter().map(|(path, text)| (path, text.replace("@ROOT@", &root))),
        );
    }

    pub fn set_pillar(&self, pillar: &Value) {
        let mut all = json!({"root": self.root});
        for (key, value) in pillar.as_object().expect("a pillar is a map") {
            all[key] = value.clone();
        }
        let files =
            [("top.sls", "base: {'*': [data]}".into()), ("data.sls", format!("#!json\n{all}"))];
        write_tree(&self.fleet.dir().join("pillar"), files);
    }

    /// Reads a file in the work directory. Returns `None` if it is missing.
    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root.join(name)).ok()
    }

    /// Runs `brine-call` in the directory that has `states`, `pillar` and `work`.
    pub fn call(&self, arguments: &[&str]) -> Outcome {
        let flag = if self.master.is_some() { "--timeout=30" } else { "--local" };
        let mut command = self.minion.command("brine-call");
        Outcome::of(command.current_dir(self.fleet.dir()).arg(flag).args(arguments))
    }

    /// Calls a `state.*` function.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> StateRun {
        let outcome = self.call(&[&["--out=json"], arguments].concat());
        StateRun::new(&outcome.json()["local"], outcome)
    }

    /// Adds `sls` to the state tree as `main.sls` and applies it, with keywords such as
    /// `test=True`.
    #[track_caller]
    pub fn apply(&self, sls: &str, keywords: &[&str]) -> StateRun {
        self.fleet.write("states/main.sls", sls.replace("@ROOT@", &self.root.to_string_lossy()));
        self.run(&[&["state.apply", "main"], keywords].concat())
    }
}

impl StateRun {
    /// `answer` is one minion's part of the outcome.
    pub fn new(answer: &Value, outcome: Outcome) -> Self {
        let tagged = answer.as_object().into_iter().flatten().map(|(tag, result)| {
            let mut result = result.clone();
            result["tag"] = tag.as_str().into();
            result
        });
        let mut results = Vec::from_iter(tagged);
        results.sort_by_key(|result| result["__run_num__"].as_u64());
        Self { outcome, results }
    }

    /// Each state id with its result, such as `a:ok b:changed c:would d:failed`.
    pub fn summary(&self) -> String {
        let word = |result: &Value| match result["result"].as_bool() {
            Some(true) if result["changes"] == json!({}) => "ok",
            Some(true) => "changed",
            Some(false) => "failed",
            None => "would",
        };
        let each = self
            .results
            .iter()
            .map(|it| format!("{}:{}", it["__id__"].as_str().unwrap_or("?"), word(it)));
        Vec::from_iter(each).join(" ")
    }

    /// Asserts that [`summary`](Self::summary) is as given.
    #[track_caller]
    pub fn assert_summary(self, summary: &str) -> Self {
        assert_eq!(self.summary(), summary, "{}{}", self.outcome.stdout, self.outcome.stderr);
        self
    }

    /// The first result with this id.
    #[track_caller]
    pub fn result(&self, id: &str) -> &Value {
        self.results.iter().find(|result| result["__id__"] == id).expect("a state has that id")
    }
}
