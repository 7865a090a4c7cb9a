use brine_wire::value::json;

use super::*;

fn problem(text: &str) -> String {
    load(text).unwrap_err().to_string()
}

#[test]
fn scalars_mean_what_they_mean_to_salt() {
    let text =
        "[0644, -010, 1e3, 12:30, 2025-03-14, None, ~, Off, 1.5e+3, '1', !!str 1, !!float 1]";
    let expected =
        json!([644, -8, "1e3", 750, "2025-03-14", "None", null, false, 1500.0, "1", "1", 1.0]);
    assert_eq!(load(text), Ok(expected));
    assert_eq!(load("{8080: a, yes: b, ~: c}"), Ok(json!({"8080": "a", "true": "b", "null": "c"})));
    assert_eq!(load("# nothing"), Ok(Value::Null));
}

#[test]
fn numbers_have_any_size_and_keys_keep_their_kind() {
    let text = "{5: 18446744073709551616, '6': -0x10000000000000000, no: -.inf, ~: 1.0e+999}";
    let expected = "{5: 18446744073709551616, '6': -18446744073709551616, False: -inf, None: inf}";
    assert_eq!(python::repr(&load(text).unwrap()), expected);
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    assert_eq!(load("\u{feff}a: |\r\n  x\r\n  y\r\nb: 1\r\n"), Ok(json!({"a": "x\ny\n", "b": 1})));
    assert_eq!(load("ｘ"), Ok(json!("ｘ")));
}

#[test]
fn a_block_scalar_gains_no_final_newline() {
    for (text, expected) in [
        ("a: |\n  é", "é"),
        ("a: >\n  x\n  y", "x y"),
        ("a: |-\n  x", "x"),
        ("a: |\n  x\n  ", "x\n"),
        ("a: |\n  x\n   ", "x\n "),
        ("a: |+\n  x\n\n  ", "x\n\n"),
        ("a: |\n  x\n# end", "x\n"),
    ] {
        assert_eq!(load(text), Ok(json!({"a": expected})), "{text:?}");
    }
}

#[test]
fn merged_keys_yield_to_a_maps_own() {
    let text = "- &a {x: 1, y: 1}\n- &b {z: 2}\n- {<<: [*a, *b], y: 3, '<<': 4}";
    assert_eq!(load(text).unwrap()[2], json!({"x": 1, "z": 2, "y": 3, "<<": 4}));
    assert!(problem("<<: [{x: 1}, {x: 2}]").ends_with("`x` comes from two merged maps"));
}

#[test]
fn an_error_gives_the_line_and_column() {
    assert_eq!(problem("a: 1\nb: 2\na: 3"), "line 3, column 1: the key `a` is repeated");
    for (text, place) in [
        ("a: 1\nb: c: d", "line 2, column 5:"),
        ("a: 1\nb: \u{1b}", "line 2, column 4:"),
        ("a: &a [*a]", "line 1, column 8:"),
        ("a: !!python/object x", "line 1, column 4:"),
        ("a: 1\n---\nb: 2", "line 2, column 1:"),
    ] {
        assert!(problem(text).starts_with(place), "{}", problem(text));
    }
}

#[test]
fn depth_and_expansion_are_bounded_through_aliases_too() {
    let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
    assert!(load(&nested(64)).is_ok());
    assert!(problem(&nested(65)).contains("64 levels"));
    assert!(problem(&nested(100_000)).contains("64 levels"));
    assert!(problem(&format!("- &a {}\n- [*a]", nested(63))).contains("64 levels"));
    let doubling: String = (0..40).map(|n| format!("- &a{} [*a{n}, *a{n}]\n", n + 1)).collect();
    assert!(problem(&format!("- &a0 x\n{doubling}")).contains("64 MiB"));
}

#[test]
fn any_text_gives_a_value_or_an_error_inside_it() {
    assert!(load("{!,").is_err() && load("\"\\").is_err());
    let pieces: Vec<_> = "[]{},:-?!&*|>'\"\\#%<.0a_é \n\r\t".chars().collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let text: String = (0..random.usize(..12)).filter_map(|_| random.choice(&pieces)).collect();
        if let Err(error) = load(&text) {
            assert!(error.line <= text.matches(['\n', '\r']).count() + 2, "{text:?}: {error}");
        }
    }
}
