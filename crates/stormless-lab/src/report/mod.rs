//! Tables, charts and pages.
