//! Syncing: what jobs and state runs get, from which environment and commit.

use brine_harness::{Fleet, Repository, Site, previous_release, wait_until, write_tree};
use serde_json::{Value, json};

use super::restart;

fn returning(value: &str) -> String {
    format!("def get():\n    'Returns a word.'\n    return '{value}'\n")
}

const USES_WORD: &str = "a: {test.show_notification: [text: {{ salt.word.get() }}]}";

/// The comment of a run's only state.
fn comment(run: &Value) -> &Value {
    &run.as_object().expect("the run has results").values().next().unwrap()["comment"]
}

#[test]
fn a_sync_reports_changes_removes_files_and_lasts_for_every_process() {
    let mut site = Site::with_master();
    let (one, two) = (returning("one"), returning("two"));
    site.set_files(&[
        ("_modules/word.py", &one),
        ("_modules/other.py", &one),
        ("_modules/notes.txt", ""),
        ("_utils/lib/part.py", ""),
        ("_returners/own.py", ""),
    ]);
    restart(&mut site);
    let ask = |site: &Site, call: &[&str]| {
        let call = [&["--static", "--out=json", Site::ID], call].concat();
        site.master.as_ref().unwrap().brine(&call).json()[Site::ID].take()
    };
    assert_eq!(ask(&site, &["word.get"]), "'word.get' is not available.");
    let all = ask(&site, &["saltutil.sync_all"]);
    assert_eq!(
        json!([all["modules"], all["utils"], all["states"], all["returners"]]),
        json!([["modules.other", "modules.word"], ["utils.lib.part"], [], []])
    );
    site.minion.wait_for_log("_returners/own.py");
    assert_eq!(ask(&site, &["saltutil.sync_modules"]), json!([]));
    assert_eq!(ask(&site, &["word.gett"]), "'word.gett' is not available. Did you mean word.get?");
    assert_eq!(ask(&site, &["sys.doc", "word"]), json!({"word.get": "Returns a word."}));
    assert_eq!(ask(&site, &["sys.list_modules", "wo*"]), json!(["word"]));
    assert_eq!(ask(&site, &["sys.list_functions", "word"]), json!(["word.get"]));
    let subset = site.master.as_ref().unwrap().job(&["--subset=1", "*", "word.get"]);
    assert_eq!(subset, json!({Site::ID: "one"}));

    site.set_files(&[("_modules/word.py", &two), ("_modules/secret.py", &one)]);
    restart(&mut site);
    assert_eq!(ask(&site, &["word.get"]), "one");
    site.call(&["saltutil.sync_modules", "saltenv=bsae"]).fails(1, "no environment");
    let synced = site.call(&["--out=json", "saltutil.sync_modules", "extmod_blacklist=secret"]);
    assert_eq!(synced.json()["local"], json!(["modules.word"]));
    assert_eq!(ask(&site, &["word.get"]), "two");
    let listed = json!({"modules": ["word"], "utils": ["part"]});
    assert_eq!(ask(&site, &["saltutil.list_extmods"]), listed);
}

#[test]
fn the_settings_choose_what_is_synced_and_when() {
    let mut site = Site::masterless();
    let word = returning("synced");
    site.set_files(&[("_modules/word.py", &word), ("_modules/other.py", &word)]);
    site.minion.configure(json!({
        "autoload_dynamic_modules": false, "clean_dynamic_modules": false,
        "extmod_whitelist": {"modules": ["word"]},
    }));
    site.apply(USES_WORD, &[]).outcome.fails(1, "'word.get' is not available");
    let sync = "s: saltutil.sync_modules";
    site.apply(sync, &["test=True"]).assert_summary("s:would");
    let run = site.apply(sync, &[]).assert_summary("s:changed");
    assert_eq!(run.result("s")["changes"], json!({"modules": ["modules.word"]}));
    site.set_files(&[]);
    site.apply("s: saltutil.sync_all", &[]).assert_summary("s:ok");
    assert_eq!(site.apply(USES_WORD, &[]).result("a")["comment"], "synced");

    write_tree(&site.root, [("modules/word.py", returning("local"))]);
    site.minion.configure(json!({"module_dirs": [site.root]}));
    assert_eq!(site.minion.answer(&["--local", "word.get"]), "local");
    site.minion.configure(json!({"disable_modules": ["word"]}));
    site.call(&["word.get"]).fails(1, "disable_modules");
}

#[test]
fn a_list_of_modules_covers_a_package_and_rejects_an_unknown_kind() {
    let mut site = Site::masterless();
    let word = returning("synced");
    site.set_files(&[("_modules/word.py", &word), ("_modules/package/__init__.py", &word)]);
    site.minion.configure(json!({"extmod_blacklist": {"modules": ["package"], "sdb": ["a"]}}));
    assert_eq!(site.minion.answer(&["--local", "saltutil.sync_modules"]), json!(["modules.word"]));
    site.minion.configure(json!({"extmod_whitelist": {"module": ["word"]}}));
    let refused = site.call(&["saltutil.sync_modules"]);
    assert!(refused.code != 0 && refused.stderr.contains("`module` is not a kind"), "{refused:?}");
}

#[test]
fn a_run_uses_its_own_environments_and_only_a_highstate_changes_those_of_jobs() {
    let fleet = Fleet::new();
    let [base, prod, dev] = ["base", "prod", "dev"].map(|name| {
        let (root, word) = (fleet.dir().join(name), returning(name));
        let top = "{{ salt.word.get() and 'prod' }}: {'*': [app]}";
        let files = [("_modules/word.py", &*word), ("app.sls", USES_WORD), ("top.sls", top)];
        write_tree(&root, files.into_iter().take(if name == "base" { 3 } else { 2 }));
        root
    });
    let roots = json!({"file_roots": {"base": [base], "prod": [prod], "dev": [dev]}});
    let master = fleet.master("m1", roots);
    let _minion = fleet.minion("web", &[&master], json!({}));
    let ask = |call: &[&str]| master.job(&[&["web"], call].concat())["web"].take();

    assert_eq!(comment(&ask(&["state.apply"])), "prod");
    assert_eq!(comment(&ask(&["state.apply", "app", "saltenv=dev"])), "dev");
    assert_eq!(comment(&ask(&["state.apply", "app"])), "base");
    ask(&["state.check", "saltenv=dev"]);
    assert_eq!(ask(&["word.get"]), "prod");
    assert_eq!(ask(&["saltutil.sync_modules", "saltenv=prod,dev"]), json!(["modules.word"]));
    assert_eq!(ask(&["word.get"]), "dev");
    ask(&["saltutil.sync_all"]);
    assert_eq!(ask(&["word.get"]), "prod");

    fleet.write("base/top.sls", "{{ broken");
    fleet.write("prod/_modules/word.py", returning("later"));
    master.brine(&["web", "state.apply"]).fails(1, "top.sls");
    master.brine(&["web", "saltutil.sync_all"]).fails(1, "the top files fail");
    assert_eq!(ask(&["word.get"]), "prod");
}

#[test]
fn a_run_keeps_the_code_of_its_commit_while_another_is_synced() {
    let fleet = Fleet::new();
    let (repository, dir) = (Repository::new(&fleet, "states"), fleet.dir().display());
    let sls = format!(
        "wait: {{cmd.run: [name: 'touch {dir}/began; until [ -e {dir}/go ]; do sleep .05; done', \
         reload_modules: true]}}\nlate: {{module.run: [word.get: []]}}"
    );
    repository.commit(&[("app.sls", sls.as_str()), ("_modules/word.py", &returning("first"))]);
    let git = json!({
        "fileserver_backend": ["gitfs"], "gitfs_remotes": [repository.url()], "gitfs_base": "main",
    });
    let master = fleet.master("m1", git);
    let _minion = fleet.minion("web", &[&master], json!({}));
    let run = std::thread::scope(|scope| {
        let run = scope.spawn(|| master.job(&["web", "state.apply", "app"]));
        wait_until("the run", || fleet.dir().join("began").exists());
        let before = master.brine(&["web", "word.get"]);
        repository.rewrite(&[("_modules/word.py", returning("second"))]);
        master.answer(&["fileserver.update"]);
        let after = master.brine(&["web", "saltutil.sync_all,word.get", ","]);
        fleet.write("go", "");
        assert!(before.stdout.contains("first") && after.stdout.contains("second"), "{after:?}");
        run.join().unwrap()
    });
    assert_eq!(run["web"]["module_|-late_|-late_|-run"]["changes"], json!({"word.get": "first"}));
    assert_eq!(master.job(&["web", "word.get"])["web"], "second");
}

#[test]
fn a_master_of_the_last_release_serves_python_too() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let root = fleet.dir().join("states");
    write_tree(&root, [("_modules/word.py", &*returning("old")), ("app.sls", USES_WORD)]);
    let mut master = fleet.prepare_master("m1", json!({"file_roots": {"base": [root]}}));
    master.use_previous_release(true);
    master.start();
    let minion = fleet.prepare_minion("web", &[&master], json!({}));
    assert_eq!(comment(&minion.answer(&["--timeout=30", "state.apply", "app"])), "old");
}
