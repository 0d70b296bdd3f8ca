// This takes the place of the theme's own file, which is 1.5 MB on every page. That one redraws each
// icon as SVG, and the theme's style sheet already draws them with a font.
