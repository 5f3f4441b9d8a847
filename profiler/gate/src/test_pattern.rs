//! Names for tests, as pytest writes them: `tests/test_model.py::TestDecoder::test_mask[8]`.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};

/// A pattern that names tests.
#[derive(Clone, Debug)]
pub struct TestPattern {
    text: String,
    /// `None` for a test in any file and any class.
    file: Option<GlobMatcher>,
    name: GlobMatcher,
}

impl TestPattern {
    /// Reads `FILE::NAME`, of which either half may be empty. With no `::`, a path is a file and
    /// anything else a name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let bare = without_parameters(text);
        let (file, name) = match text.split_once("::") {
            Some(halves) if bare.contains("::") => halves,
            _ if bare.contains('/') || bare.ends_with(".py") => (text, ""),
            _ => ("", text),
        };
        let file = file.trim_start_matches("./").trim_matches('/');
        if file.trim().is_empty() && name.trim().is_empty() {
            return Err("a pattern must name a test".to_owned());
        }
        let compile = |glob: &mut GlobBuilder<'_>| match glob.build() {
            Ok(glob) => Ok(glob.compile_matcher()),
            Err(error) => Err(error.kind().to_string()),
        };
        let path = format!("**/{file}");
        let path = compile(GlobBuilder::new(&path).literal_separator(true))?;
        // Brackets hold a test's parameters, so only `*` and `?` are wild.
        let literal = |character| match character {
            '[' | ']' | '{' | '}' => format!("[{character}]"),
            _ => character.to_string(),
        };
        let name: String = if name.is_empty() { "*" } else { name }.chars().map(literal).collect();
        let name = compile(GlobBuilder::new(&name).backslash_escape(false))?;
        Ok(Self { text: text.to_owned(), file: (!file.is_empty()).then_some(path), name })
    }

    /// As it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn matches(&self, test: &str) -> bool {
        let (file, name) = test.split_once("::").unwrap_or(("", test));
        let bare = without_parameters(name);
        let joints = || bare.match_indices("::").map(|(at, _)| at);
        let matches_from = |start: usize| {
            let ends = joints().filter(|&end| end > start).chain([bare.len(), name.len()]);
            ends.into_iter().any(|end| self.name.is_match(&name[start..end]))
        };
        match &self.file {
            Some(glob) => {
                Path::new(file).ancestors().any(|it| glob.is_match(it)) && matches_from(0)
            }
            None => matches_from(0) || joints().any(|at| matches_from(at + 2)),
        }
    }
}

/// A test's name without `[parameters]`, or the `@group` that pytest-xdist may add.
pub(crate) fn without_parameters(name: &str) -> &str {
    name.split(['[', '@']).next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_names_tests_as_pytest_does() {
        let test = "tests/unit/test_net.py::TestNet::test_mask[a::b/{0}\\-8]";
        for (pattern, matches) in [
            (test, true),
            ("tests/unit/test_net.py::TestNet::test_mask", true),
            ("test_net.py::TestNet", true),
            ("test_*.py::*::test_mask", true),
            ("./tests/::", true),
            ("unit/test_net.py", true),
            ("::test_ma*", true),
            ("::test_mask[*-?]", true),
            ("test_mask[a::b/{0}\\-8]", true),
            ("TestNet", true),
            ("::test_ma", false),
            ("::mask", false),
            ("::test_mask[a]", false),
            ("test_net.py::test_mask", false),
            ("net.py::TestNet", false),
            ("test_net.py::Test", false),
        ] {
            assert_eq!(TestPattern::parse(pattern).unwrap().matches(test), matches, "{pattern}");
        }
        assert!(TestPattern::parse("::").is_err() && TestPattern::parse("").is_err());
    }
}
