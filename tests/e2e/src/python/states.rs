//! Custom states, custom functions in SLS files, and the `py` renderer.

use brine_harness::Site;
use serde_json::json;

const STATES: &str = r#"
def _result(name, comment, changes=None, result=True):
    return {"name": name, "result": result, "comment": comment, "changes": changes or {}}

def mod_init(low):
    __context__["inits"] = __context__.get("inits", 0) + 1
    return True

def written(name, text, path="default"):
    return __states__["file.managed"](name, contents=text + " " + path)

def twice(name, **kwargs):
    return __states__["own.written"](name, "twice", **kwargs)

def seen(name, **kwargs):
    facts = [__env__, __low__["__id__"], __opts__["test"], __context__["inits"], len(__running__)]
    return _result(name, [str(facts), str(kwargs)])

def changing(name):
    return _result(name, "", {"new": 1}, None if __opts__["test"] else True)

def malformed(name):
    return {"name": name, "result": True}

def raising(name):
    raise ValueError("no good")

def mod_watch(name, sfun=None, **kwargs):
    return _result(name, "reacted to " + sfun, {"reacted": True})
"#;

const SLS: &str = "
written: {own.written: [name: @ROOT@/a, text: one]}
twice: {own.twice: [name: @ROOT@/b, path: given, parallel: true]}
seen: {own.seen: [extra: 1, order: 20000, require: [twice]]}
watching: {own.seen: [watch: [written], order: last]}
first: {test.succeed_with_changes: [prereq: [changing], order: last]}
changing: {own.changing: [order: last]}
";

#[test]
fn a_custom_state_has_salts_globals_hooks_and_requisites() {
    let site = Site::masterless();
    site.set_files(&[("_states/own.py", STATES)]);
    let dry = site.apply(SLS, &["test=True"]);
    assert_eq!((&dry.result("written")["result"], site.read("a")), (&json!(null), None));

    let run = site.apply(SLS, &[]);
    assert_eq!(run.outcome.code, 0, "{:#?}", run.outcome);
    assert_eq!(
        [site.read("a").unwrap(), site.read("b").unwrap()],
        ["one default\n", "twice given\n"]
    );
    assert_eq!(run.result("seen")["comment"], "['base', 'seen', False, 1, 2]\n{'extra': 1}");
    assert_eq!(run.result("watching")["comment"], "reacted to seen");
    assert_ne!(run.result("first")["changes"], json!({}));
    assert_eq!(run.result("changing")["result"], true);

    let bad = "a: own.malformed\nb: own.raising\nc: own.written\nd: {own.changing: [nmae: x]}\n\
        e: own.writen\nf: {own.seen: [umask: '077']}\ng: own.changing";
    let run = site.apply(bad, &[]);
    for (id, why) in [
        ("a", "malformed return: it has no `changes`, `comment`"),
        ("b", "_states/own.py, line 26: ValueError: no good"),
        ("c", "`text` is missing"),
        ("d", "`nmae` is not supported; did you mean `name`?"),
        ("e", "Did you mean own.written?"),
        ("f", "`umask` is not supported"),
    ] {
        let result = run.result(id);
        assert!(
            result["result"] == false && result["comment"].to_string().contains(why),
            "{result}"
        );
    }
    assert_eq!(run.result("g")["result"], true);
    let listed = site.minion.answer(&["--local", "sys.list_state_functions", "own.t*"]);
    assert_eq!(listed, json!(["own.twice"]));
}

#[test]
fn custom_functions_serve_templates_guards_slots_and_module_run() {
    let site = Site::masterless();
    let late = "import os\ndef __virtual__():\n    return os.path.exists('@ROOT@/ready')\n\
        def get():\n    return 'loaded'";
    site.set_files(&[
        ("_modules/own.py", "def same(value):\n    return value"),
        ("_modules/late.py", late),
        ("_modules/hashutil.py", "def md5_digest(text):\n    return 'mine'"),
        ("_modules/hosts.py", "def list_hosts():\n    return {}"),
    ]);
    let sls = "
text: {test.show_notification: [text: \"{{ salt['own.same'](1) }} {{ salt.hashutil.md5_digest('a') }} \
    {{ 'own.same' in salt }} {{ 'late.get' in salt }} {{ salt.hashutil.base64_b64encode('a') }}\"]}
guarded: {test.succeed_with_changes: [onlyif: [{fun: own.same, value: false}]]}
slot: {test.show_notification: [text: '__slot__:salt:own.same(given)']}
ready: {file.touch: [name: @ROOT@/ready, reload_modules: true]}
late: {module.run: [late.get: [], own.same: [value: [1]]]}
host: {host.present: [name: a.test, ip: 192.0.2.1, test: true]}
";
    let run = site.apply(sls, &[]);
    let run =
        run.assert_summary("text:ok guarded:ok slot:ok ready:changed late:changed host:would");
    assert_eq!(run.result("text")["comment"], "1 mine True False YQ==");
    assert_eq!(run.result("slot")["comment"], "given");
    assert_eq!(run.result("late")["changes"], json!({"late.get": "loaded", "own.same": [1]}));
    assert!(run.result("host")["warnings"].to_string().contains("the custom hosts.list_hosts"));
}

#[test]
fn the_py_renderer_makes_top_files_states_and_templates() {
    let site = Site::masterless();
    let sls = "\u{feff}#!py\r\ndef run():\r\n    name = __pillar__['root'] + '/' + __sls__\r\n    \
        given = [{'source': 'salt://text.py'}, {'template': 'py'}, {'context': {'word': __env__}}]\r\n    \
        return {'file': {'file.managed': [{'name': name}] + given}}";
    let text = "def word():\n    return context['word']\ndef run():\n    \
        return ' '.join([word(), grains['kernel'], __salt__['test.echo']('x')])";
    site.set_files(&[
        ("top.sls", "#!py\ndef run():\n    return {'base': {grains['id']: ['app']}}"),
        ("app.sls", sls),
        ("text.py", text),
    ]);
    site.run(&["state.apply"]).assert_summary("file:changed");
    assert_eq!(site.read("app").unwrap(), "base Linux x");
    site.apply("#!py\ndef run():\n    return 1 / 0", &[]).outcome.fails(1, "main.sls, line 3");
    let rendered = ["--local", "slsutil.renderer", "salt://top.sls"];
    assert_eq!(site.minion.answer(&rendered), json!({"base": {Site::ID: ["app"]}}));
}

#[test]
fn a_custom_state_can_call_state_single() {
    let site = Site::masterless();
    let wrapper = "def via(name, state_function, arguments):\n    \
        (tag, result), = __salt__['state.single'](state_function, name, queue=False, **arguments).items()\n    \
        return {**result, 'comment': tag + ' ' + result['comment']}\n\
        def endless(name):\n    return via(name, 'wrap.endless', {})";
    site.set_files(&[("_states/own.py", STATES), ("_states/wrap.py", wrapper)]);
    let sls = "
custom: {wrap.via: [name: @ROOT@/a, state_function: own.written, arguments: {text: one}]}
guarded: {wrap.via: [name: touch @ROOT@/b, state_function: cmd.run, arguments: {unless: 'true'}]}
dry: {wrap.via: [name: @ROOT@/c, state_function: file.touch, arguments: {test: true}]}
absent: {wrap.via: [state_function: no_such.state, arguments: {}]}
endless: wrap.endless";
    site.apply(sls, &["test=True"]);
    assert_eq!(site.read("a"), None);
    let run = site.apply(sls, &[]);
    assert_eq!(["a", "b", "c"].map(|it| site.read(it)), [Some("one default\n".into()), None, None]);
    for (id, result, part) in [
        ("custom", json!(true), "/a_|-written "),
        ("guarded", json!(true), "unless"),
        ("dry", json!(null), "_|-touch "),
        ("absent", json!(false), "is not available"),
        ("endless", json!(false), "nests over 16 deep"),
    ] {
        let found = run.result(id);
        assert!(
            found["result"] == result && found["comment"].to_string().contains(part),
            "{found}"
        );
    }
}
