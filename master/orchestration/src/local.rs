//! Runs states and functions on the master's own host, through `brine-call --local`.
//!
//! Each call gets a private directory with its settings, files and pillar, so that no argument is on
//! a command line.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::function::Return;
use brine_runtime::process::{Limits, run_blocking};
use brine_runtime::{python, storage};
use brine_sls::tree::{MAX_BYTES, Tree, TreePath};
use brine_states::{Chunk, Outcome};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json, text};

use crate::host::Host;

/// The SLS that holds the state, and the pillar's.
const SLS: &str = "orchestration-step";

/// The kinds of file that a template can import.
const IMPORTS: &[&str] = &[".j2", ".jinja", ".json", ".sls", ".yaml", ".yml"];

static GRAINS: OnceLock<Map> = OnceLock::new();

pub(crate) struct LocalHost<'a>(&'a dyn Host);

impl<'a> LocalHost<'a> {
    pub(crate) fn new(host: &'a dyn Host) -> Self {
        Self(host)
    }

    /// The host's grains when they were first read. There are none if the minion is not installed.
    pub(crate) fn grains(&self) -> Result<Map> {
        if GRAINS.get().is_none() && program()?.exists() {
            let dir = self.directory(&Map::new())?;
            let grains = run(dir.path(), &["grains.items"]).context("cannot read the grains")?;
            GRAINS.get_or_init(|| grains.as_object().cloned().unwrap_or_default());
        }
        Ok(GRAINS.get().cloned().unwrap_or_default())
    }

    /// Applies a state. It gets the files that its arguments name, and those that a template may
    /// import. If it `reacts`, it watches a state that changes.
    pub(crate) fn apply(
        &self,
        chunk: &Chunk,
        arguments: &Map,
        pillar: &Map,
        test: bool,
        reacts: bool,
    ) -> Result<Outcome> {
        let dir = self.directory(pillar)?;
        let files = dir.path().join("files");
        for url in brine_states::sources(chunk) {
            let tree = self.0.files(&url.environment)?;
            let is_source = |path: &TreePath| path.relative_to(&url.path).is_some();
            let has_template = python::is_true(&arguments["template"]);
            let is_import = |path: &TreePath| IMPORTS.iter().any(|it| path.as_str().ends_with(it));
            for path in tree.list()?.iter() {
                if *path == url.path || is_source(path) || has_template && is_import(path) {
                    copy(&*tree, path, &files)?;
                }
            }
        }
        let mut arguments = arguments.clone();
        arguments.extend(reacts.then(|| ("watch", json!([{"test": "watched"}]))));
        apply(dir.path(), &chunk.full_function(), &arguments, test)
    }

    /// With `as_condition`, the value is `False` unless the function passes as an `onlyif`.
    pub(crate) fn call(&self, call: &Call, pillar: &Map, as_condition: bool) -> Result<Return> {
        let args = Value::from_iter(call.args.iter().map(|it| it.value.clone()));
        let kwargs =
            Map::from_iter(call.kwargs.iter().map(|(name, it)| (name.clone(), it.value.clone())));
        let mut arguments = Map::new();
        if as_condition {
            let mut condition = kwargs.clone();
            condition.insert("fun", call.function.as_str().into());
            condition.insert("args", args.clone());
            arguments.insert("onlyif", vec![Value::from(condition)].into());
        }
        arguments.insert("name", call.function.as_str().into());
        arguments.insert("args", args);
        arguments.insert("kwargs", kwargs.into());
        let mut outcome = apply(self.directory(pillar)?.path(), "module.run", &arguments, false)?;
        match outcome.changes.remove("ret") {
            Some(value) => Ok(Return::ok(value)),
            None if outcome.has_failed() => bail!(outcome.comment),
            None => Ok(Return::ok(false)),
        }
    }

    /// `options` are those of a state's `onlyif`.
    pub(crate) fn command_succeeds(&self, command: &str, options: &Map) -> Result<bool> {
        let mut arguments = options.clone();
        arguments.insert("onlyif", command.into());
        let dir = self.directory(&Map::new())?;
        let outcome = apply(dir.path(), "test.succeed_with_changes", &arguments, false)?;
        ensure!(!outcome.has_failed(), outcome.comment);
        Ok(outcome.has_changes())
    }

    fn directory(&self, pillar: &Map) -> Result<tempfile::TempDir> {
        let root = self.0.local_dir();
        storage::private_dir(&root)?;
        let dir = tempfile::Builder::new().prefix("call-").tempdir_in(&root)?;
        let path = |name: &str| dir.path().join(name).to_string_lossy().into_owned();
        let mut settings = json!({
            "id": self.0.id(), "root_dir": root.to_string_lossy(),
            "file_roots": {"base": [path("files")]}, "pillar_roots": {"base": [path("pillar")]},
        });
        let tree = self.0.tree_settings();
        settings["jinja_env"] = tree.jinja_env.into();
        settings["jinja_trim_blocks"] = tree.jinja_trim_blocks.into();
        settings["jinja_lstrip_blocks"] = tree.jinja_lstrip_blocks.into();
        fs::write(path("minion"), text::encode(&settings))?;
        fs::create_dir(path("files"))?;
        fs::create_dir(path("pillar"))?;
        write_sls(&dir.path().join("pillar"), "top", &json!({"base": {"*": [SLS]}}))?;
        write_sls(&dir.path().join("pillar"), SLS, &pillar.clone().into())?;
        Ok(dir)
    }
}

fn program() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("brine-call"))
}

fn apply(dir: &Path, function: &str, arguments: &Map, test: bool) -> Result<Outcome> {
    // The slots have been resolved, so this text is a value, which may have come from a minion.
    ensure!(!arguments.values().any(brine_states::has_slot), "a value looks like a slot");
    let lines = arguments.iter().map(|(name, value)| Value::from_iter([(name, value.clone())]));
    let state = Value::from_iter([(function, Value::from(Vec::from_iter(lines)))]);
    write_sls(
        &dir.join("files"),
        SLS,
        &json!({"watched": "test.succeed_with_changes", "step": state}),
    )?;
    let test = if test { "test=True" } else { "test=False" };
    let answer = run(dir, &["state.sls", SLS, "concurrent=True", test])?;
    let result =
        answer.as_object().and_then(|results| results.values().find(|it| it["__id__"] == "step"));
    Ok(Outcome::of_result(result.with_context(|| python::text(&answer))?))
}

fn run(dir: &Path, words: &[&str]) -> Result<Value> {
    let mut command = Command::new(program()?);
    command.arg("-c").arg(dir).args(["--local", "--out=json"]).args(words);
    let limits = Limits { max_bytes: MAX_BYTES, stderr_tail: Some(2048), ..Limits::default() };
    let output = run_blocking(command, String::new(), &limits)?;
    let answer = text::decode_map(&output.stdout).and_then(|mut all| all.remove("local"));
    answer.with_context(|| {
        format!("brine-call failed: {}", String::from_utf8_lossy(&output.stderr).trim())
    })
}

fn write_sls(dir: &Path, name: &str, data: &Value) -> Result<()> {
    Ok(fs::write(dir.join(format!("{name}.sls")), format!("#!json\n{}", text::encode(data)))?)
}

fn copy(tree: &dyn Tree, path: &TreePath, to: &Path) -> Result<()> {
    let Some(content) = tree.content(path)? else { return Ok(()) };
    fs::create_dir_all(to.join(path.dir()))?;
    let (mut file, mut offset) = (fs::File::create(to.join(path.as_str()))?, 0);
    loop {
        let piece = content.piece(offset)?;
        if piece.is_empty() {
            return Ok(());
        }
        file.write_all(&piece)?;
        offset += piece.len() as u64;
    }
}
