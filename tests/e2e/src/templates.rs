//! Generated templates, rendered by Brine and by Salt.

use std::process::Command;
use std::sync::Arc;

use brine_harness::{program, repo_path, require, write_tree};
use brine_runtime::yaml;
use brine_sls::render::Guarded;
use brine_sls::template::{Functions, Scope, Templates};
use brine_sls::tree::{Directory, Tree, TreePath};
use brine_wire::Call;
use brine_wire::value::{Value, text};

/// The functions that the grammar calls are resolved from the template's scope, so this is never
/// called.
struct Lookups;

impl Functions for Lookups {
    fn has(&self, name: &str) -> bool {
        ["grains.filter_by", "grains.get", "pillar.get", "pillar.item"].contains(&name)
    }

    fn call(&self, call: &Call) -> anyhow::Result<Value> {
        anyhow::bail!("{} was called", call.function)
    }
}

fn render(case: &Value) -> Result<String, String> {
    let directory = tempfile::tempdir().unwrap();
    let files = case["files"].as_object().unwrap().iter();
    write_tree(directory.path(), files.map(|(name, text)| (name.as_str(), text.as_str().unwrap())));
    let templates = Templates::new(Arc::new(Directory::open(&[directory.path().into()]).unwrap()));
    let mut scope = Scope::new(Arc::new(Lookups));
    for name in ["grains", "pillar"] {
        scope.set_map(name, yaml::load(case[name].as_str().unwrap()).unwrap().as_object().unwrap());
    }
    let rendered = templates.render(&TreePath::new("t").unwrap(), &scope);
    rendered.map(|rendered| rendered.text).map_err(|error| error.problem)
}

/// `FUZZ_SEED` and `FUZZ_ROUNDS` choose other cases.
#[test]
fn generated_templates_give_salts_text_or_fail_where_it_fails() {
    let python = program("brine").parent().unwrap().with_file_name("salt").join("bin/python");
    require!(python.exists(), "Salt, which tests/install-salt installs");
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let (seed, rounds) = (setting("FUZZ_SEED", "0"), setting("FUZZ_ROUNDS", "4000"));
    let mut generator = Command::new(python);
    let made = generator
        .arg("-B")
        .arg(repo_path("tests/jinja/cases.py"))
        .args([&seed, &rounds])
        .output()
        .unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));

    let (mut same_text, mut wrong) = (0, Vec::new());
    for case in str::from_utf8(&made.stdout).unwrap().lines().map(|it| text::parse(it).unwrap()) {
        match (render(&case), case["text"].as_str()) {
            (Ok(text), Some(salts)) if text == salts => same_text += 1,
            (Ok(_), None) if case["may_render"] == true => {}
            (Err(problem), None) if problem != "the template engine failed" => {}
            (other, _) => wrong.push(format!("{case}\n  Brine gives {other:?}")),
        }
    }
    assert!(
        wrong.is_empty(),
        "{} differ:\n{}",
        wrong.len(),
        wrong[..wrong.len().min(5)].join("\n")
    );
    assert!(same_text * 4 > rounds.parse::<usize>().unwrap() * 3, "only {same_text} rendered");
}

/// A reactor's files are rendered by every master, with untrusted variables.
#[test]
fn a_guarded_render_refuses_unseeded_random_values_and_nested_templates() {
    let render = |expression: &str| {
        let directory = tempfile::tempdir().unwrap();
        write_tree(directory.path(), [("t", format!("v: {{{{ {expression} }}}}"))]);
        let tree: Arc<dyn Tree> = Arc::new(Directory::open(&[directory.path().into()]).unwrap());
        let scope = || Scope::new(Arc::new(Lookups));
        Guarded::render(&tree, &TreePath::new("t").unwrap(), scope).err().map(|it| it.problem)
    };
    assert_eq!(render("[1, 2] | random_shuffle('seed') | first"), None);
    assert!(render("[1, 2] | random").unwrap().contains("needs a seed"));
    assert!(render("salt['slsutil.renderer'](string='a')").unwrap().contains("cannot be used"));
}
