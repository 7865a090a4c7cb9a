//! The `json!` macro.

/// Builds a [`Value`](super::Value) in JSON's syntax. A key is one token, and any expression that
/// serializes may stand for a value.
#[macro_export]
macro_rules! json {
    (null) => { $crate::value::Value::Null };
    ([$($members:tt)*]) => { $crate::json!(@list [] $($members)*) };
    ({$($entries:tt)*}) => { $crate::json!(@map [] $($entries)*) };

    (@list [$($done:expr,)*]) => { $crate::value::Value::Array(vec![$($done),*]) };
    (@list [$($done:tt)*] $member:tt $(, $($rest:tt)*)?) => {
        $crate::json!(@list [$($done)* $crate::json!($member),] $($($rest)*)?)
    };
    (@list [$($done:tt)*] $member:expr $(, $($rest:tt)*)?) => {
        $crate::json!(@list [$($done)* $crate::json!($member),] $($($rest)*)?)
    };

    (@map [$($done:expr,)*]) => {{
        let entries: [($crate::value::Key, $crate::value::Value); _] = [$($done),*];
        $crate::value::Value::Object(entries.into_iter().collect())
    }};
    (@map [$($done:tt)*] $key:tt : $value:tt $(, $($rest:tt)*)?) => {
        $crate::json!(@map [$($done)* ($key.into(), $crate::json!($value)),] $($($rest)*)?)
    };
    (@map [$($done:tt)*] $key:tt : $value:expr $(, $($rest:tt)*)?) => {
        $crate::json!(@map [$($done)* ($key.into(), $crate::json!($value)),] $($($rest)*)?)
    };

    ($other:expr) => { $crate::value::to_value(&$other).expect("Brine's own types are data") };
}
