use std::collections::BTreeMap;

use brine_sls::render::{Gpg, Renderer};
use brine_sls::template::Scope;

use super::*;
use crate::error::StateError;

/// One environment of files without templates.
struct Files(Renderer);

impl SlsSource for Files {
    fn names(&self, _: &str) -> Result<Vec<String>> {
        self.0.names()
    }

    fn prefetch_sls(&self, _: &str, _: &[String]) {}

    fn render(&self, _: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>> {
        let Some(path) = self.0.locate(sls)? else { return Ok(None) };
        Ok(self.0.render(&path, || -> Scope { unreachable!() })?.map(|data| (path, data)))
    }
}

/// Compiles `main.sls` in a tree that also has the files in `more`.
fn compile(main: &str, more: &[(&str, &str)]) -> Result<Plan, StateError> {
    let file =
        |&(path, text): &(&str, &str)| (TreePath::new(path).unwrap(), text.as_bytes().into());
    let files: BTreeMap<_, Arc<[u8]>> = [("main.sls", main)].iter().chain(more).map(file).collect();
    let files =
        Files(Renderer::new(Arc::new(files), Gpg::new("/nowhere".into()), Default::default()));
    Plan::compile(HighState::collect(&files, &[("base".into(), vec!["main".into()])])?, &|_| false)
}

fn order(plan: &Plan) -> String {
    let name = |step: &Step| {
        format!("{}{}", plan.chunks[step.chunk].name, if step.is_probe { "?" } else { "" })
    };
    Vec::from_iter(plan.steps.iter().map(name)).join(" ")
}

#[test]
fn every_compile_error_names_its_file_and_id() {
    for (main, expected) in [
        ("a: {test.nop: }", "base: main.sls: `a`: nothing follows `test.nop:`"),
        ("a: {test.nop: [], test.other: []}", "two states of the module test"),
        ("a: {test: []}", "`test` has no function"),
        ("a: {test.nop: [name x]}", "a colon may be missing"),
        ("a: {test.nop: [require: b]}", "in `require`: a requisite takes a list"),
        ("a: {test.nop: [require: [test.nop: b]]}", "write `test` for `test.nop`"),
        ("a: {test.nop: [watch_in: [cmd: b]]}", "`watch_in` names `cmd: b`, which is not in"),
        ("a: {test.nop: [name: [x, y]]}", "for several, use `names`"),
        (
            "include: [gone, 'z*']",
            "no SLS `gone` in the environment base\nbase: main.sls: `include`: no SLS matches",
        ),
        ("include: [..up]", "leads out of the root"),
        ("[a]", "does not render to a map"),
        (
            "x: {test.nop: [require: [a]]}\na: {test.nop: [require: [b]]}\nb: {cmd.run: [onfail: [a]]}",
            "cycle: `test: a` of main.sls needs `cmd: b` of main.sls needs `test: a` of main.sls",
        ),
    ] {
        let error = format!("{:#}", compile(main, &[]).err().unwrap());
        assert!(error.contains(expected), "{main}: {error}");
    }
}

#[test]
fn use_copies_missing_arguments_but_not_the_name_or_requisites() {
    let main = "a: {file.managed: [name: /a, mode: 600, user: x, require: [c], use_in: [file: c]]}
b: {file.managed: [mode: 644, use: [file: /a]]}
c: file.managed";
    let plan = compile(main, &[]).unwrap();
    let arguments = |index: usize| {
        let all = &plan.chunks[index].arguments;
        ["name", "mode", "user", "require"].map(|name| all.get(name).cloned().unwrap_or_default())
    };
    assert_eq!(Value::from_iter(arguments(1)), brine_wire::value::json!(["b", 644, "x", null]));
    assert_eq!(Value::from_iter(arguments(2)), brine_wire::value::json!(["c", 600, "x", null]));
}

#[test]
fn excluding_a_state_drops_its_requisites_and_an_empty_sls_can_be_required() {
    let main =
        "include: ['lib.*']\nexclude: [id: gone]\na: {test.nop: [require: [sls: lib.empty]]}";
    let lib = [("lib/empty.sls", ""), ("lib/x.sls", "gone: {test.nop: [require_in: [test: a]]}")];
    assert_eq!(order(&compile(main, &lib).unwrap()), "a");
}

#[test]
fn one_id_runs_with_only_its_dependencies() {
    let main =
        "a: test.nop\nb: {test.nop: [require: [a]]}\nc: test.nop\nd: {test.nop: [prereq: [b]]}";
    assert_eq!(order(&compile(main, &[]).unwrap()), "a b? d b c");
    assert_eq!(order(&compile(main, &[]).unwrap().retain_id("d").unwrap()), "a b? d");
    assert!(compile(main, &[]).unwrap().retain_id("e").is_err());
}

#[test]
fn every_step_follows_its_dependencies_and_cycles_are_always_detected() {
    let mut random = fastrand::Rng::with_seed(8);
    let kinds = ["require", "watch", "onchanges", "onfail_any", "require_any"];
    for round in 0..200 {
        // Each state depends only on lower-numbered ones, but they are declared in random order.
        let mut states = Vec::from_iter((0..12).map(|n| {
            let dependencies =
                (0..n).filter(|_| random.u8(..4) == 0).map(|other| format!("s{other}"));
            let dependencies =
                Vec::from_iter(dependencies.chain((n == 11).then(|| "s0".into()))).join(", ");
            let (kind, order) = (kinds[random.usize(..kinds.len())], random.i8(-2..9));
            let back = if n == 0 && round % 2 == 1 { ", onfail: [s11]" } else { "" };
            format!("s{n}: {{test.nop: [{kind}: [{dependencies}], order: {order}{back}]}}\n")
        }));
        random.shuffle(&mut states);
        let plan = compile(&states.concat(), &[]);
        assert_eq!(plan.is_err(), round % 2 == 1);
        let Ok(plan) = plan else { continue };
        assert_eq!(plan.steps.len(), 12);
        for (position, step) in plan.steps.iter().enumerate() {
            assert!(
                plan.dependencies(*step)
                    .iter()
                    .all(|(_, dependency)| plan.steps[..position].contains(dependency))
            );
        }
    }
}
