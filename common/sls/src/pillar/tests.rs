use brine_runtime::config::{Role, Settings};
use brine_wire::value::{Value, json};

use super::*;
use crate::render::Gpg;
use crate::tree;

type Files<'a> = &'a [(&'a str, &'a str)];

fn source(environments: &[(&str, Files<'_>)]) -> Source {
    let open = |&(name, files): &(&str, Files<'_>)| {
        (
            name.to_owned(),
            Arc::new(Renderer::new(
                tree::of(files),
                Gpg::new("/absent".into()),
                Default::default(),
            )),
        )
    };
    Source { environments: environments.iter().map(open).collect(), origin: None }
}

fn pillar(sources: &[Source], id: &str, environment: Option<&str>) -> Result<Value, PillarError> {
    let grains =
        brine_wire::value::from_value(json!({"id": "forged", "ipv4": ["10.1.2.3"]})).unwrap();
    let subject = Subject::minion(id.parse().unwrap(), grains, environment.map(Into::into));
    let rules = Rules::read(&Settings::empty(Role::Master)).unwrap();
    let stages = Vec::from_iter(sources.iter().cloned().map(Stage::Files));
    compile(&stages, subject, &Arc::default(), &rules, None)
        .map(|pillar| pillar.into_values().into())
}

/// Compiles the pillar of a tree whose top file assigns `a` to every minion.
fn of(files: Files<'_>) -> Result<Value, PillarError> {
    let files = [&[("top.sls", "base: {'*': [a]}")], files].concat();
    pillar(&[source(&[("base", &files)])], "m", None)
}

#[test]
fn environments_merge_in_order_unless_one_is_asked_for() {
    let sources = [source(&[
        ("base", &[("top.sls", "base: {'*': [a]}\nqa: {'*': [b]}"), ("a.sls", "v: base\nbase: 1")]),
        ("qa", &[("b.sls", "v: {{ saltenv }}\nqa: 1")]),
        ("dev", &[("top.sls", "dev: {'*': [a]}"), ("a.sls", "v: dev")]),
    ])];
    assert_eq!(pillar(&sources, "m", None).unwrap(), json!({"v": "dev", "base": 1, "qa": 1}));
    assert_eq!(pillar(&sources, "m", Some("dev")).unwrap(), json!({"v": "dev"}));
    assert_eq!(pillar(&sources, "m", Some("base")).unwrap(), json!({"v": "base", "base": 1}));
    assert!(pillar(&sources, "m", Some("prod")).unwrap_err().to_string().contains("`prod`"));
}

#[test]
fn a_later_source_sees_and_overrides_an_earlier_one() {
    let first: Files<'_> =
        &[("top.sls", "base: {'*': [a]}"), ("a.sls", "db: {role: main, port: 1}")];
    let top = "base: {'db:role:ma*': [{match: pillar}, a], 'db:role:x': [{match: pillar_pcre}, b], \
        'not I@db:port:1': [b], 'm and J@db:role:m.in': [c]}";
    let second: Files<'_> = &[
        ("top.sls", top),
        ("c.sls", "c: 1"),
        ("a.sls", "db: {port: {{ salt.pillar.get('db:port') + pillar.db.port }} }"),
    ];
    let sources = [source(&[("base", first)]), source(&[("base", second)])];
    assert_eq!(
        pillar(&sources, "m", None).unwrap(),
        json!({"db": {"role": "main", "port": 2}, "c": 1})
    );
}

#[test]
fn a_top_file_orders_its_targets_and_knows_the_minion_by_its_real_id() {
    let top = "base:\n  10.0.0.0/8: [{match: ipcidr}, {order: 1}, a]\n  'G@id:m': [b]\n  'G@id:forged': [c]";
    let files = [
        ("top.sls", top),
        ("a.sls", "v: a"),
        ("b.sls", "v: b\nb: {{ grains.id }}"),
        ("c.sls", "c: 1"),
    ];
    assert_eq!(
        pillar(&[source(&[("base", &files)])], "m", None).unwrap(),
        json!({"v": "a", "b": "m"})
    );
}

#[test]
fn one_minions_render_leaves_nothing_for_the_next() {
    let sls = "{% import_yaml 'd.yaml' as d %}{% set l = [] %}{% do l.append(grains.id) %}\
        {% do d.l.extend(l) %}l: {{ d.l }}";
    let sources = [source(&[(
        "base",
        &[("top.sls", "base: {'*': [a]}"), ("a.sls", sls), ("d.yaml", "l: []")],
    )])];
    for id in ["one", "two"] {
        assert_eq!(pillar(&sources, id, None).unwrap(), json!({"l": [id]}));
    }
}

#[test]
fn whatever_cannot_be_honoured_is_an_error_and_never_a_smaller_pillar() {
    let cases: &[(Files<'_>, &str)] = &[
        (&[("a.sls", "include: [gone]")], "a.sls: there is no SLS `gone`"),
        (&[("a.sls", "include: [gone.*]")], "there is no SLS `gone.*`"),
        (&[("a.sls", "include: [u.*]"), ("u/amy.sls", ""), ("u/j.doe.sls", "")], "u/j.doe.sls"),
        (&[("a.sls", "v: {{ 1 if '22.04' >= 24 else 2 }}")], "cannot be ordered"),
        (&[("a.sls", "include: b")], "takes a list"),
        (&[("a.sls", "include: [{b: {kye: x}}]")], "`defaults` and `key`"),
        (&[("a.sls", "v: {{ salt['cmd.run']('id') }}")], "`salt['cmd.run']` is undefined"),
        (&[("a.sls", "v: {{ salt.cmd.run('id') }}")], "cannot call cmd.run"),
        (
            &[("a.sls", "#!yaml|gpg\nv: '-----BEGIN PGP MESSAGE----- -----END PGP MESSAGE-----'")],
            "gpg_keydir",
        ),
        (&[("top.sls", "base: {'m and': [a]}")], "top.sls: the target is malformed"),
        (&[("top.sls", "base: {'*': [{match: range}]}")], "the matcher `range`"),
        (&[("top.sls", "prod: {'*': [a]}")], "in the environment `prod`"),
        (&[("top.sls", "base: {'*': a}")], "a list of SLS names"),
        (&[("top.sls", "[base]")], "a map of environments"),
    ];
    for (files, reason) in cases {
        let error = of(files).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_top_file_that_is_gone_or_is_for_another_environment_is_an_error() {
    let lost = [source(&[("base", &[("a.sls", "v: 1")])])];
    assert!(pillar(&lost, "m", None).unwrap_err().to_string().contains("there is no top.sls"));
    assert_eq!(pillar(&[source(&[("base", &[])])], "m", None).unwrap(), json!({}));
    let branch = [source(&[("dev", &[("top.sls", "base: {'*': [a]}"), ("a.sls", "v: 1")])])];
    assert!(pillar(&branch, "m", Some("dev")).unwrap_err().to_string().contains("and not `dev`"));
}

#[test]
fn the_defaults_of_an_include_reach_what_that_includes() {
    let files = [
        ("a.sls", "include: [{b: {defaults: {size: 12}}}]"),
        ("b.sls", "include: [c]"),
        ("c.sls", "x: {{ size | default(4) }}"),
    ];
    assert_eq!(of(&files).unwrap(), json!({"x": 12}));
}

#[test]
fn an_error_shows_nothing_of_a_block_of_text() {
    let error =
        of(&[("a.sls", "key: |\n  s3cret: x\n\n  s3cret: y\nb: {{ nothing }}")]).unwrap_err();
    assert!(!error.to_string().contains("s3cret"), "{error}");
}

#[test]
fn includes_that_multiply_are_stopped() {
    let doubling = "include:\n{% for key in 'xy' %}\n- f{{ (sls[1:]|int) + 1 }}: {key: {{ key }}}\n{% endfor %}";
    let (names, leaf) = (
        Vec::from_iter((1..30).map(|n| format!("f{n}.sls"))),
        format!("v: {}", "x".repeat(1 << 20)),
    );
    let mut files = Vec::from_iter(names.iter().map(|name| (name.as_str(), doubling)));
    files.extend([("a.sls", doubling), ("f30.sls", &leaf)]);
    assert!(of(&files).unwrap_err().to_string().contains("merges over 100000 files"));
    files.extend([("f8.sls", &*leaf)]);
    assert!(of(&files).unwrap_err().to_string().contains("64 MiB"));
}

#[test]
fn an_error_quotes_no_value_and_tells_the_minion_only_the_place() {
    for bad_line in [
        "a: {{ 's3cret' + 1 }}",
        "a: {% set v = 's3cret' %}{{ {'k': 1}[v] }}",
        "a: {{ '%d' % 's3cret' }}",
        "a: {{ 's3cret'|abs }}",
        "a: {{ 's3cret'|round }}",
        "a: {{ range('s3cret') }}",
        "a: {{ 's3cret'.nope() }}",
        "a: {{ 's3cret: ['|load_yaml }}",
        "a: {{ 's3cret'|load_json }}",
        "a: {{ salt['grains.filter_by']('s3cret') }}",
        "a: s3cret: 1",
        "a: !!int s3cret",
    ] {
        let error = of(&[("a.sls", &format!("other_minion: s3cret\n{bad_line}\n"))]).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("s3cret"), "{bad_line}: {error}");
        assert_eq!(error.for_minion(), "a.sls, line 2 in the pillar environment base has an error");
    }
}

#[test]
fn minions_share_the_data_of_a_template_only_while_its_text_is_the_same() {
    let files = [("top.sls", "base: {'*': [a]}"), ("a.sls", "role: {{ grains.id[:-1] }}")];
    let sources = [source(&[("base", &files)])];
    let roles = ["db1", "db2", "web1", "db3"].map(|id| pillar(&sources, id, None).unwrap());
    assert_eq!(roles, ["db", "db", "web", "db"].map(|role| json!({"role": role})));
}
