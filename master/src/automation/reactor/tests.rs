use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use brine_sls::tree::{Tree, TreePath};
use brine_wire::value::{Value, json};

use super::reaction::render;
use super::{Reaction, ReactionKind};

/// Renders the first file as the rule. The others can be included.
fn rendered(files: &[(&str, &str)], data: &Value) -> Vec<Result<Reaction>> {
    let path = |name| TreePath::new(name).unwrap();
    let tree = files.iter().map(|(name, text)| (path(name), Arc::from(text.as_bytes())));
    let tree: Arc<dyn Tree> = Arc::new(tree.collect::<BTreeMap<_, Arc<[u8]>>>());
    render(&tree, &path(files[0].0), "app/x", data, |runner| runner != "no.such")
}

/// Renders each reaction as `[function, target, args, kwargs]`, or as its error.
fn reactions(rule: &str, data: Value) -> Value {
    let row = |reaction: Result<Reaction>| match reaction {
        Err(error) => format!("{error:#}").into(),
        Ok(reaction) => {
            let (function, call) = (reaction.function(), reaction.call);
            let target =
                if let ReactionKind::Local(it) = reaction.kind { Some(it.text) } else { None };
            let args: Value = call.args.into_iter().map(|it| it.value).collect();
            let kwargs: Value = call.kwargs.into_iter().map(|(key, it)| (key, it.value)).collect();
            json!([function, target, args, kwargs])
        }
    };
    rendered(&[("rule.sls", rule)], &data).into_iter().map(row).collect()
}

fn hostile_text(random: &mut fastrand::Rng) -> String {
    const PIECES: &[&str] = &[
        "\n",
        "\n  ",
        "\n    - ",
        "\r\n",
        "\u{85}",
        "\u{2028}",
        "\t",
        "\0",
        " ",
        ": ",
        "- ",
        "? ",
        ",",
        "'",
        "\"",
        "\\",
        "#",
        "&a ",
        "*a",
        "!!int ",
        "|",
        ">",
        "[",
        "]",
        "{",
        "}",
        "<<",
        "---",
        "~",
        "{{ 7*7 }}",
        "{% raw %}",
        "=",
        "k=v",
        "runas=root",
        "true",
        "007",
        "0xf",
        "é",
        "__kwarg__",
        "\nevil:\n  local.cmd.run:\n    - tgt: '*'\n",
        "\n    - kwarg: {runas: root}",
        "[1, 2]",
    ];
    (0..random.usize(..6)).map(|_| PIECES[random.usize(..PIECES.len())]).collect()
}

fn hostile_value(random: &mut fastrand::Rng, depth: u8) -> Value {
    let inner = |random: &mut fastrand::Rng| hostile_value(random, depth - 1);
    match random.u8(..if depth == 0 { 5 } else { 7 }) {
        0 => [Value::Null, true.into(), (-1.5).into()][random.usize(..3)].clone(),
        1 => random.u64(..).into(),
        5 => (0..random.u8(..3)).map(|_| inner(random)).collect(),
        6 => (0..random.u8(..3)).map(|_| (hostile_text(random), inner(random))).collect(),
        _ => hostile_text(random).into(),
    }
}

#[test]
fn no_value_changes_the_shape_of_a_rule_and_each_arrives_as_it_was_sent() {
    let rule = r#"
{% macro wrap(x) %}<{{ x }}>{% endmacro %}
{% set block %}{{ data.s }}!{% endset %}
# {{ data.s }}
for_{{ data.s }}:
  local.test.arg:
    - tgt: web
    - arg:
      - {{ data.s }}
      - '{{ data.s }}'
      - "{{ data.s }}"
      - |
        a {{ data.s }}
      - {{ 'x' ~ data.s }}
      - {{ data.s.split(',')[0] }}
      - {{ wrap(data.s) }}
      - {{ block }}
      - {% filter trim %} [{{ data.s }}] {% endfilter %}
      - +{{ data.s }}
      - {{ data.s }}=1
      - [{{ data.s }}, {{ data.v }}]
      - word={{ data.v }}
      - 'flow={"a": "{{ data.s }}", "b": {{ data.v | json }}}'
    - kwarg:
        bare: {{ data.v }}
        json: {{ data.v | json }}
        tojson: {{ data.v | tojson }}
        yaml: {{ data.v | yaml }}
        block:
          {{ data.v | yaml(False) | indent(10) }}
        quoted: [{{ data.s | yaml_dquote }}, {{ data.s | yaml_squote }}, {{ data.s | safe }}]
        deep: { {{ data.s }}: 1 }
"#;
    for seed in 0..500 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (s, v) = (hostile_text(random), hostile_value(random, 2));
        let args = json!([
            s,
            s,
            s,
            format!("a {s}\n"),
            format!("x{s}"),
            s.split(',').next(),
            format!("<{s}>"),
            format!("{s}!"),
            format!("[{s}]"),
            format!("+{s}"),
            format!("{s}=1"),
            [s, v],
        ]);
        let kwargs = json!({
            "word": v, "flow": {"a": s, "b": v}, "bare": v, "json": v, "tojson": v, "yaml": v,
            "block": v, "quoted": [s, s, s], "deep": {(&s): 1},
        });
        let expected = json!([["local.test.arg", "web", args, kwargs]]);
        assert_eq!(reactions(rule, json!({"s": s, "v": v})), expected, "seed {seed}");
    }
}

#[test]
fn nothing_that_is_printed_becomes_a_reaction_a_function_or_an_argument() {
    let data = json!({
        "name": "cmd.run", "map": {"runas": "root"}, "list": ["a", "b"],
        "rule": {"a": {"local.test.ping": [{"tgt": "*"}]}},
    });
    let local = |rest: &str| format!("a:\n  local.test.arg:\n    - tgt: web\n    - {rest}");
    for (rule, expected_error) in [
        ("{{ data.rule | json }}".into(), "only ever one value"),
        ("{% macro m() %}a: runner.manage.up{% endmacro %}{{ m() }}".into(), "only ever one value"),
        ("a: {{ data.rule.a | json }}".into(), "only ever one value"),
        ("a: runner.{{ data.name }}".into(), "cannot be printed"),
        ("a:\n  local.{{ data.name }}: [tgt: web]".into(), "cannot be printed"),
        ("a:\n  local: ['{{ data.name }}', tgt: web]".into(), "cannot be printed"),
        ("a:\n  runner.manage.up: {{ data.map | json }}".into(), "only ever one value"),
        (local("{{ data.map | json }}"), "only ever one value"),
        (local("{{ data.name }}: 1"), "cannot be printed"),
        (local("arg: {{ data.list | json }}"), "only ever one value"),
        (local("kwarg: {{ data.map | json }}"), "only ever one value"),
        (local("args: [{{ data.map }}]"), "only ever one value"),
        (local("kwarg: { {{ data.name }}: 1 }"), "cannot be printed"),
        (local("kwarg: {<<: {{ data.map | json }} }"), "line 4: bad YAML"),
    ] {
        let found = reactions(&rule, data.clone());
        let is_refused = found[0].as_str().is_some_and(|error| error.contains(expected_error));
        assert!(is_refused && found[1].is_null(), "{rule}\n{found}");
    }
}

#[test]
fn salts_forms_are_parsed_and_an_invalid_reaction_affects_no_other() {
    let rule = "
new: {local.state.apply: [tgt: [a, b], args: [mods: web, pillar: {n: 1}]]}
old: {cmd.cmd.run: [tgt: '{{ data.id }}', arg: [ls, cwd=/tmp], kwarg: {timeout: 3}]}
long: {local: [test.ping, tgt: 7]}
bare: runner.manage.up
loose: {runner.jobs.lookup_jid: [jid: '1']}
key: {wheel.key.accept: [match: web]}
typo: {local.test.ping: [tgt: a, tgt_typ: list]}
here: {caller.test.ping: []}
unknown: runner.no.such
";
    let found = reactions(rule, json!({"id": "web*"}));
    let expected = json!([
        ["local.state.apply", "a,b", [], {"mods": "web", "pillar": {"n": 1}}],
        ["local.cmd.run", "web[*]", ["ls"], {"cwd": "/tmp", "timeout": 3}],
        ["local.test.ping", "7", [], {}],
        ["runner.manage.up", null, [], {}],
        ["runner.jobs.lookup_jid", null, [], {"jid": "1"}],
        ["wheel.key.accept", null, [], {"match": "web"}],
    ]);
    let (good, bad) = found.as_array().unwrap().split_at(6);
    assert_eq!(json!(good), expected);
    let expected_errors = ["did you mean `tgt_type`", "`caller` reactions", "no runner `no.such`"];
    assert_eq!(bad.len(), expected_errors.len());
    for (error, expected_error) in bad.iter().zip(expected_errors) {
        assert!(error.as_str().unwrap().contains(expected_error), "{error}");
    }
}

#[test]
fn a_rule_reaches_no_process_and_no_file_outside_its_tree() {
    for (rule, expected_error) in [
        ("{{ salt.cmd.run('true') }}", "cannot call cmd.run"),
        ("#!yaml|gpg\na: b", "gpg cannot be used"),
        ("{% include '../other.sls' %}", "leads out of the root"),
    ] {
        let found = reactions(rule, json!({}));
        assert!(found[0].as_str().unwrap().contains(expected_error), "{found}");
    }
}

#[test]
fn a_reaction_is_named_by_the_rules_content_and_not_by_its_path_or_what_it_prints() {
    let rule = "{% for n in [1, 2] %}\nat_{{ data.seq }}_{{ n }}: runner.manage.up\n{% endfor %}\n\
                {% include 'more' %}";
    let names = |path, more, seq: u8| {
        let all = rendered(&[(path, rule), ("more", more)], &json!({"seq": seq}));
        Vec::from_iter(all.into_iter().map(|reaction| reaction.unwrap().name))
    };
    let first = names("a.sls", "", 1);
    assert_ne!(first[0], first[1]);
    assert_eq!(first, names("b.sls", "", 2));
    assert_ne!(first[0], names("a.sls", "# changed", 1)[0]);
}
