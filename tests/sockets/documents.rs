//! The page of settings is generated from their table. `UPDATE=1 cargo test documents` rewrites it.

use rollcall::SETTINGS;

#[test]
fn the_settings_page_matches_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let rows = SETTINGS.iter().map(|setting| {
        let default = if setting.default.is_empty() {
            String::new()
        } else {
            format!("`{}`", setting.default)
        };
        let site = if setting.site_only { " Site only." } else { "" };
        format!(
            "| `{}` | {default} | {}{site} |\n",
            setting.variable(),
            setting.help
        )
    });
    let table = format!(
        "| Variable | Default | Meaning |\n|---|---|---|\n{}",
        rows.collect::<String>()
    );
    let (before, rest) = page.split_at(page.find("| Variable | Default |").unwrap());
    let expected = format!("{before}{table}{}", &rest[rest.find("\n\n").unwrap() + 1..]);
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(path, &expected).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), expected);
}
