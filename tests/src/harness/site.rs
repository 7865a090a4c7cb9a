//! A minion with a state tree, a pillar and a folder for its states to work in.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Fleet, Master, Minion, Outcome};

/// Its pillar always has `root`, the path of the work folder. In the files that it is given, `@ROOT@`
/// stands for that path too.
pub struct Site {
    pub minion: Minion,
    pub master: Option<Master>,
    /// The work folder.
    pub root: PathBuf,
    pub fleet: Fleet,
}

/// What a state run answered.
#[derive(Debug)]
pub struct Applied {
    pub outcome: Outcome,
    /// In the order in which they ran, each with its key as `tag`.
    pub results: Vec<Value>,
}

/// Makes `root` hold exactly these files.
pub fn plant(root: &Path, files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]>)>) {
    let _ = fs::remove_dir_all(root);
    fs::create_dir_all(root).expect("the folder is made");
    for (path, text) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap_or(root)).expect("the folder is made");
        fs::write(path, text).expect("the file is written");
    }
}

impl Site {
    pub const ID: &str = "web01.example.test";

    /// Its calls have `--local`.
    pub fn masterless() -> Self {
        Self::new(false)
    }

    /// The tree and the pillar are a master's. The minion's service is not yet started.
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
        plant(&site.root, [("", ""); 0]);
        site
    }

    /// Makes the state tree hold exactly these.
    pub fn set_files(&self, files: &[(&str, &str)]) {
        let root = self.root.to_string_lossy();
        plant(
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
        plant(&self.fleet.dir().join("pillar"), files);
    }

    /// A file of the work folder, or `None` if there is none.
    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root.join(name)).ok()
    }

    pub fn call(&self, arguments: &[&str]) -> Outcome {
        let flag = if self.master.is_some() { "--timeout=30" } else { "--local" };
        self.minion.call(&[&[flag], arguments].concat())
    }

    /// Calls one of `state.*`.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Applied {
        let outcome = self.call(&[&["--out=json"], arguments].concat());
        Applied::new(&outcome.json()["local"], outcome)
    }

    /// Applies this text as an SLS, beside the files that the tree has, with keywords such as
    /// `test=True`.
    #[track_caller]
    pub fn apply(&self, sls: &str, keywords: &[&str]) -> Applied {
        self.fleet.write("states/main.sls", sls.replace("@ROOT@", &self.root.to_string_lossy()));
        self.run(&[&["state.apply", "main"], keywords].concat())
    }
}

impl Applied {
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

    /// Each id with how it ended, such as `a:ok b:changed c:would d:failed`.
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

    /// Asserts the summary.
    #[track_caller]
    pub fn is(self, summary: &str) -> Self {
        assert_eq!(self.summary(), summary, "{}{}", self.outcome.stdout, self.outcome.stderr);
        self
    }

    /// The first result with this id.
    #[track_caller]
    pub fn of(&self, id: &str) -> &Value {
        self.results.iter().find(|result| result["__id__"] == id).expect("a state has that id")
    }
}
