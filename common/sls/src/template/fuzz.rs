//! Fuzz test for templates.

use brine_fuzz::Mutator;

use super::tests::render;

const SYNTAX: &str = "{{ }} {% %} {%- -%} {{- +%} {# #} ( ) [ ] { } [] {} () , : . | % ~ * ** = - ns.x \
    (1,) < >= [1] %2 %[1] \tif\t \telse\t \tin\t \tis\t \tnot\t \tas\t \tand\t \trecursive \tset\t \tdo\t \
    kwargs varargs loop caller() none {%raw%} {%endraw%} {%else%} {%endif%} {%endfor%} {%endset%} \
    {%break%} {%endmacro%} {%endload%} import_yaml load_yaml 9223372036854775807 -1 1e308 \\ \\N{ é";

#[test]
fn a_template_gives_text_or_an_error_of_its_own() {
    let cases = include_str!("cases.txt").split("\n\n---\n");
    let templates =
        Mutator::new(cases.filter_map(|case| Some(case.split_once("\n=>\n")?.0)), SYNTAX);
    templates.run_on_text(5000, |source, _| {
        assert!(!render(source).contains("the template engine failed"))
    });
}
