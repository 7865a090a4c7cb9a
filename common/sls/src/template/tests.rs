use std::sync::Arc;

use brine_wire::Call;
use brine_wire::value::json;

use super::*;
use crate::tree;

/// Has one function, which returns its arguments.
struct Echo;

impl Functions for Echo {
    fn has(&self, name: &str) -> bool {
        name == "test.arg"
    }

    fn call(&self, call: &Call) -> anyhow::Result<brine_wire::value::Value> {
        anyhow::ensure!(self.has(&call.function), "{} is not here", call.function);
        Ok(call.as_list().into())
    }
}

const FILES: &[(&str, &str)] = &[
    ("lib/map.jinja", "{% from './names.jinja' import here %}{% set site = {'shells': [here]} %}"),
    ("lib/own.jinja", "{% import_yaml tpldir ~ '/own.yaml' as own %}{% set folder = tpldir %}"),
    ("lib/own.yaml", "file: {{ tplfile }}"),
    ("lib/names.jinja", "{% set here = 'sibling' %}"),
    ("lib/broken.jinja", "{% macro m() %}\n\n{{ absent }}{% endmacro %}"),
    ("sizes.yaml", "large: {{ 2 ** 6 }}\n80: http\n"),
    ("bad.yaml", "a: 1\na: 2\n"),
    ("header.j2", "# {{ pillar.owner }}\n"),
    (
        "base.j2",
        "{% include 'header.j2' %}\n{% include 'no' ignore missing %}{% block b %}base{% endblock %}\n",
    ),
];

pub(super) fn render(source: &str) -> String {
    let templates = Templates::new(tree::of(&[FILES, &[("t", source)]].concat()));
    let mut scope = Scope::new(Arc::new(Echo));
    scope
        .set("pillar", &json!({"owner": "ops", "doc": {"zone": "é<1>", "list": [1, "yes", null]}}));
    let rendered = templates.render(&TreePath::new("t").unwrap(), &scope);
    rendered.map_or_else(|error| format!("ERROR {error}"), |rendered| rendered.text)
}

/// Each case is a template, a line of `=>`, and Salt's output. An expected output that starts with
/// `ERROR` is matched as a prefix.
#[test]
fn templates_give_what_they_give_in_salt() {
    let cases =
        include_str!("cases.txt").split("\n\n---\n").filter_map(|case| case.split_once("\n=>\n"));
    let wrong = cases.filter_map(|(source, expected)| {
        let (found, expected) = (render(source), expected.trim_end_matches('\n'));
        let fits =
            found == expected || expected.starts_with("ERROR") && found.starts_with(expected);
        (!fits).then(|| format!("{source}\n  gives {found}\n    not {expected}\n"))
    });
    let wrong = String::from_iter(wrong);
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn each_difference_from_salt_is_reported_at_its_line() {
    let reported = |source: &str| {
        let extra = [("t", source), ("marked", "\u{feff}a"), ("names.jinja", "")];
        let templates = Templates::new(tree::of(&[FILES, &extra].concat()));
        let path = TreePath::new("t").unwrap();
        let scope = crate::render::template_scope(&Scope::new(Arc::new(Echo)), "base", "a", &path);
        templates.render(&path, &scope).unwrap();
        let all = templates.differences().all().into_iter();
        String::from_iter(all.map(|it| format!("{}:{} {}\n", it.file, it.line, it.what)))
    };
    for (source, expected) in [
        ("{{ [1] | select }}", "t:2 a lazy sequence as text"),
        ("{% if [1] | select | length %}\nx{% endif %}", "t:2 the length"),
        ("{{ {}.keys() | json }}", "t:2 a lazy sequence, set or view as JSON"),
        ("{{ [[1] | select] | yaml }}", "t:2 a lazy sequence, set or view as YAML"),
        ("{{ [1] < (2,) }}", "t:2 ordering"),
        ("{{ 1 | md5 }}", "t:2 hashing"),
        ("{{ 0 | quote }}", "t:2 `quote` of something"),
        ("{{ 'a b' | json | quote }}", "t:2 `quote` of markup"),
        ("{{ [1] | yaml | load_yaml }}", "t:2 `load_yaml`"),
        ("{{ 'x' ~ odict(a=1) }}", "t:2 an ordered map"),
        ("{{ odict(a=1) | pprint }}", "t:2 an ordered map"),
        ("{% set a %}{% include 'sizes.yaml' without context %}{% endset %}", "t:2 `include"),
        ("{{ tplroot }}", "t:2 a variable"),
        ("{% if sls is defined %}{% endif %}", "t:2 a variable"),
        ("{% include 'marked' %}", "marked:1 a byte order mark"),
        ("{% import './names.jinja' as names %}", "t:2 a relative path"),
    ] {
        let found = reported(&format!("\n{source}"));
        assert!(found.starts_with(expected) && found.lines().count() == 1, "{source}: {found}");
    }
    assert!(reported("\u{feff}a").starts_with("t:1 a byte order mark"));
    let as_in_salt = "{% set tplroot = 'a' %}{{ tplroot | quote }} {{ [1] | select | list | json }} \
        {{ odict(a=1) }} {{ none | quote }} {{ (1,) | yaml }} {% import 'marked' as marked %} \
        {% import 'lib/map.jinja' as map %}{% include 'sizes.yaml' without context %}";
    assert_eq!(reported(as_in_salt), "");
}

#[test]
fn only_the_outermost_file_keeps_its_last_newline_and_line_ends_become_unix() {
    assert_eq!(render("a {{ 1 }}"), "a 1");
    assert_eq!(render("#jinja2: {}\ra\r"), "a\n");
    assert_eq!(
        render("\u{feff}a {{ 1 }}\r\n{% include 'header.j2' %}|\r\n\r\n"),
        "a 1\n# ops|\n\n"
    );
}

#[test]
fn an_error_has_the_users_line_and_those_around_it_after_any_rewriting() {
    let source = "{% import_yaml\n'sizes.yaml' as s %}\n{% set a = [1,\n2 % 2] %}\n{{ nope }}\nz\n";
    let shown = render(source);
    assert!(shown.starts_with("ERROR t, line 5: "), "{shown}");
    let around = "\n     3 | {% set a = [1,\n     4 | 2 % 2] %}\n>    5 | {{ nope }}\n     6 | z";
    assert!(shown.ends_with(around), "{shown}");
}

#[test]
fn no_depth_of_syntax_overflows_the_stack() {
    let repeat = |head: &str, part: &str, tail: &str, times| {
        render(&[head, &part.repeat(times), tail].concat())
    };
    for (head, part, tail, fits) in [
        ("{{ 'a'", " + pillar.owner", " }}", 990),
        ("{{ ", "not ", "pillar }}", 990),
        ("{{ 1", "|abs", " }}", 490),
        ("{{ ", "- ", "1 }}", 90),
    ] {
        assert!(!repeat(head, part, tail, fits).starts_with("ERROR"), "{part}");
        assert!(repeat(head, part, tail, 100_000).contains("deeper than the limit"), "{part}");
    }
}

#[test]
fn a_text_or_a_list_can_be_built_by_adding_to_it() {
    let source = "{% set n = namespace(s='', l=[]) %}{% for i in range(7000) %}\
        {% set n.s = n.s + 'allow from 10.0.0.' + i | string + ';' %}{% set n.l = n.l + [i] %}\
        {% endfor %}{{ n.s | length }} {{ n.l | length }}";
    assert_eq!(render(source), "159890 7000");
}

#[test]
fn a_runaway_template_is_stopped() {
    let nested = |body: &str| {
        format!(
            "{{% set n = namespace(v=[], s='x') %}}{{% for i in range(99) %}}{body}{{% endfor %}}"
        )
    };
    let deep = |body: &str| nested(&format!("{{% for j in range(500) %}}{body}{{% endfor %}}"));
    let shared = "{% set top = [] %}{% set n = namespace(v=top) %}{% for i in range(50) %}\
        {% set next = ['x' * 9999] %}{% do n.v.extend([next, next]) %}{% set n.v = next %}{% endfor %}";
    for (source, reason) in [
        (nested("{% for j in range(99999) %}{% if j %}{% endif %}{% endfor %}"), "steps"),
        (deep("{% set n.v = [n.v] %}") + "{{ n.v }}", "recursion"),
        (deep("{% set n.v = (n.v,) %}") + "{{ {n.v: 1} }}", "recursion"),
        (
            deep("{% set n.v = {1: n.v.copy} %}{% set n.v = [n.v] %}") + "{{ n.v | json }}",
            "cannot be written",
        ),
        (deep("{% set n.v = n.v | select %}") + "{{ n.v | list }}", "recursion"),
        (deep("{% set n.v = [n.v] %}") + "{{ salt.test.arg(n.v) }}", "nested deeper"),
        (nested("{% set n.s = n.s ~ n.s %}"), "steps"),
        ("{{ 9 ** (9 ** 9) }}".into(), "digits"),
        (nested("{{ 'x' * 700000 }}"), "64 MiB"),
        ("{{ 'x'.ljust(10 ** 12) }}".into(), "steps"),
        ("{{ (['x' * 99999] * 50000) | pprint }}".into(), "steps"),
        ("{{ ([('k', 'x' * 99999)] * 50000) | urlencode }}".into(), "steps"),
        ("{{ (['x' * 99999] * 50000) ~ '' }}".into(), "steps"),
        ("{{ '%4000000000s' % 1 }}".into(), "steps"),
        ("{{ '% 40000000000d' % 1 }}".into(), "steps"),
        ("{{ '{:42949672964}'.format(1) }}".into(), "steps"),
        ("{{ '{0[}]:s>4000000000}'.format({'}': 1}) }}".into(), "steps"),
        ("{{ ('%(a)s' * 9999) % {'a': 'x' * 999999} }}".into(), "steps"),
        ("{{ ('{0[0]}' * 9999).format(['x' * 999999]) }}".into(), "steps"),
        ("{{ ('{a.b}' * 9999).format(a={'b': 'x' * 999999}) }}".into(), "steps"),
        (format!("{shared}{{{{ top ~ '' }}}}"), "limit of"),
        (format!("{shared}{{{{ top | json }}}}"), "steps"),
        ("{% set a = [] %}{% do a.append({'k': (a,)}) %}{{ a }}".into(), "contains itself"),
        ("{% set n = namespace() %}{% set n.me = n %}{{ n }}".into(), "contains itself"),
        ("{% macro m(kwargs_) %}{{ m([kwargs]) }}{% endmacro %}{{ m(1) }}".into(), "recursion"),
        ("{% include 't' %}".into(), "recursion"),
        ("{% include '../etc/passwd' %}".into(), "out of the root"),
    ] {
        let shown = render(&source);
        assert!(shown.starts_with("ERROR t") && shown.contains(reason), "{source}: {shown:.300}");
    }
}

#[test]
fn values_that_refer_to_each_other_are_freed_with_their_scope() {
    let source = "{% set l = [text] %}{% do l.append(l) %}{% set d = {'t': text} %}{% do d.update(d=d.get) %}\
        {% macro m() %}{{ text }}{% endmacro %}{% set n = namespace(t=text) %}{% set n.n = n %}\
        {% from 'lib/broken.jinja' import m as other with context %}{% for x in [text] %}{{ loop.changed(loop) }}{% endfor %}";
    let mut scope = Scope::new(Arc::new(Echo));
    scope.set("text", &json!("kept"));
    let Some(brine_jinja::Value::Str(text)) = scope.get("text").cloned() else { panic!() };
    Templates::new(tree::of(FILES)).render_text("t", source, &scope).unwrap();
    assert!(Arc::strong_count(&text) > 2);
    drop(scope);
    assert_eq!(Arc::strong_count(&text), 1);
}

#[test]
fn a_header_sets_the_syntax_of_included_files_too_and_errors_count_its_line() {
    let header = r#"#jinja2: {"variable_start_string": "<<", "variable_end_string": ">>"}"#;
    assert_eq!(
        render(&format!("{header}\n<< 1 >>{{% include 'header.j2' %}}")),
        "1# {{ pillar.owner }}"
    );
    assert!(render(&format!("{header}\n\n<< nope >>")).starts_with("ERROR t, line 3: `nope`"));
    assert!(
        render("#jinja2: {\"block_end_string\": 1}\n").contains("`block_end_string` takes text")
    );
}

#[test]
fn lint_finds_unsupported_features_in_any_branch() {
    let source = "{% if false %}{{ a | shout | map('nope') | select('odder') }}\n\
        {{ a.translate() }}{{ 'c.d' not in salt }}{{ grains.get('gpus') }}{{ grains.os }}\
        {{ salt.grains.get('lvm:main') }}{{ lipsum() }}{{ salt['a.b']() }}{{ salt.test.arg() }}{% include './x' %}{% endif %}";
    let templates = Templates::new(tree::of(&[("lib/t", source), ("bad", "\n{% if %}")]));
    let lint = |name| templates.lint(&TreePath::new(name).unwrap(), &Echo);
    let TemplateLint { unsupported, imports, .. } = lint("lib/t").unwrap();
    let unsupported =
        Vec::from_iter(unsupported.iter().map(|it| format!("{} {} {}", it.line, it.kind, it.name)));
    let expected = "1 filter shout, 1 filter nope, 1 test odder, 2 method translate, 2 function c.d, \
        2 grain gpus, 2 function grains.get, 2 grain lvm:main, 2 function a.b";
    assert_eq!((unsupported.join(", ").as_str(), imports[0].as_str()), (expected, "lib/x"));
    assert!(
        lint("bad").unwrap_err().to_string().starts_with("bad, line 2: expected an expression")
    );
}
