//! The options of `git init`.

use brine_runtime::python;
use brine_wire::value::Value;

pub struct Init<'a> {
    pub bare: bool,
    pub template: Option<&'a str>,
    pub separate_git_dir: Option<&'a str>,
    pub shared: &'a Value,
}

impl Init<'_> {
    pub fn options(&self) -> Vec<String> {
        let shared = match self.shared {
            Value::Null => None,
            // Salt's YAML reads the mode 0660 as 660.
            Value::Number(mode) => Some(format!("0{mode}")),
            other => Some(python::text(other).to_lowercase()),
        };
        let options = [
            self.bare.then(|| "--bare".into()),
            self.template.map(|it| format!("--template={it}")),
            self.separate_git_dir.map(|it| format!("--separate-git-dir={it}")),
            shared.map(|it| format!("--shared={it}")),
        ];
        options.into_iter().flatten().collect()
    }
}
