use brine_wire::value::json;

use super::*;
use crate::template::Functions;
use crate::tree;

struct NoFunctions;

impl Functions for NoFunctions {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn call(&self, _: &brine_wire::Call) -> anyhow::Result<Value> {
        anyhow::bail!("there are no functions")
    }
}

fn render(source: &str) -> Result<Value, RenderError> {
    let files = [("a.sls", source), ("part.sls", "fine: 1\nbroken: [\n")];
    let renderer = Renderer::new(tree::of(&files), Gpg::new("/absent".into()), Default::default());
    let scope = || Scope::new(Arc::new(NoFunctions));
    Ok(Value::clone(&renderer.render(&TreePath::new("a.sls").unwrap(), scope)?.unwrap()))
}

#[test]
fn the_first_line_chooses_the_renderers() {
    for (source, expected) in [
        ("a: {{ 1 + 1 }}", json!(2)),
        ("#!/usr/bin/env salt\na: {{ 2 }}", json!(2)),
        ("#!yaml\na: '{{ 2 }}'", json!("{{ 2 }}")),
        ("#! jinja | yaml | gpg\n{{- 'a: no' }}", json!(false)),
        ("#!json\n{\"a\": \"{%\"}", json!("{%")),
        ("#!jinja|json\n{\"a\": {{ [1]|json }}}", json!([1])),
    ] {
        assert_eq!(render(source).unwrap(), json!({"a": expected}), "{source}");
    }
}

#[test]
fn other_renderers_are_refused_by_name() {
    for (source, reason) in [
        ("#!mako\na: 1", "line 1: the renderer `mako` is not supported"),
        ("#!py\ndef run(): pass", "the renderer `py` is not supported here"),
        ("#!mako|yaml\n", "the renderer `mako`"),
        ("#!yaml|jinja\n", "jinja or py before it"),
        ("#!jinja\n", "must be yaml or json"),
    ] {
        let error = render(source).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn bad_yaml_is_placed_on_the_line_that_wrote_it() {
    for (source, place) in [
        ("a: 1\n\ta: 2\n", "a.sls, line 2"),
        ("{% for i in range(9) %}\nk{{ i }}: 1\n{% endfor %}\n\nx: 1\nx: 2\n", "a.sls, line 6"),
        ("{#\n\n#}\n{%- set v = 'b: c' -%}\n\nfine: 1\na: {{ v }}\n", "a.sls, line 7"),
        ("#!jinja|yaml\n{% if true %}\n\n{% include 'part.sls' %}{% endif %} }\n", "a.sls, line 4"),
        ("fine: 0\n{% include 'part.sls' %}]\n", "part.sls, line 1"),
        ("#!json\n{\n\"a\": nope}", "a.sls, line 3"),
    ] {
        assert_eq!(render(source).unwrap_err().location(), place, "{source}");
    }
}

#[test]
fn the_lines_around_an_error_can_be_shown_without_their_values() {
    let source = "db:\n  - password: s3cret!\n  - url: a:{{ f('s3cret', 31337) }}@b\n  s3cret\n{% set x = 's3cret\n";
    let error =
        RenderError::new(&TreePath::new("a").unwrap(), "bad").at(3, &*tree::of(&[("a", source)]));
    let expected = "a, line 3: bad\n     1 | db:\n     2 |   - password: ***\n\
        >    3 |   - url: ***{{ f(***, ***) }}***\n     4 |   ***\n     5 | ***";
    assert_eq!(error.without_values().to_string(), expected);
}

#[test]
fn a_relative_include_starts_at_the_directory_of_its_file() {
    let name = |name, file| included_name(name, &TreePath::new(file).unwrap()).ok();
    assert_eq!(name(".c.d", "a/b/init.sls").unwrap(), "a.b.c.d");
    assert_eq!(name("..c", "a/b/x.sls").unwrap(), "a.c");
    assert_eq!(name(".c", "x.sls").unwrap(), "c");
    assert_eq!(name("c", "a/x.sls").unwrap(), "c");
    assert_eq!(name("..c", "x.sls"), None);
}
