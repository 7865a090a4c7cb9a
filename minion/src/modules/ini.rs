//! `ini.*`

use brine_system::argument_types::Utf8Only;
use brine_system::filesystem::AbsolutePath;
use brine_system::ini::{Ini, Separator};
use brine_wire::value::Map;

use crate::exec::functions;

functions! {
    /// Sets options, as in `sections='{main: {level: debug}}'`, and returns the changes.
    "ini.set_option"(
        ctx,
        file_name: AbsolutePath,
        #[serde(default)] sections: Map,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
        #[serde(default)] no_spaces: bool,
    ) {
        let mut ini = Ini::open(ctx, &file_name, &separator)?;
        let changes = ini.update(&sections, no_spaces)?;
        ini.save(false).map(|()| changes)
    }

    /// Returns an option's value, or None. `section` is None for an option that is in none.
    "ini.get_option"(
        ctx,
        file_name: AbsolutePath,
        section: Option<String>,
        option: String,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
    ) {
        let ini = Ini::open(ctx, &file_name, &separator)?;
        Ok(ini.get(&section.unwrap_or_default(), &option).map(String::from))
    }

    /// Removes an option, and returns its value.
    "ini.remove_option"(
        ctx,
        file_name: AbsolutePath,
        section: Option<String>,
        option: String,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
    ) {
        let mut ini = Ini::open(ctx, &file_name, &separator)?;
        let value = ini.remove_option(&section.unwrap_or_default(), &option);
        ini.save(false).map(|()| value)
    }

    /// Returns a section's options.
    "ini.get_section"(
        ctx,
        file_name: AbsolutePath,
        section: String,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
    ) {
        Ok(Ini::open(ctx, &file_name, &separator)?.section(&section))
    }

    /// Removes a section, and returns its options.
    "ini.remove_section"(
        ctx,
        file_name: AbsolutePath,
        section: String,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
    ) {
        let mut ini = Ini::open(ctx, &file_name, &separator)?;
        let options = ini.remove_section(&section);
        ini.save(false).map(|()| options)
    }

    /// Returns every section and option of a file.
    "ini.get_ini"(
        ctx,
        file_name: AbsolutePath,
        #[serde(default)] separator: Separator,
        #[serde(rename = "encoding")] _encoding: Option<Utf8Only>,
    ) {
        Ok(Ini::open(ctx, &file_name, &separator)?.to_map())
    }
}
