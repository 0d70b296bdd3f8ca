title: Build a Llama
author: the Build a Llama contributors
logo: book/_static/logo.svg

# The project's public address. Set it with `python -m companion.course.book repository URL`,
# which also writes it into each lesson's first cell, where Colab needs it.
repository:
  url: ""
  branch: main

only_build_toc_files: true
exclude_patterns: [".*", ".*/**", "**/runs", runs, my-lessons, class-lessons, companion, tests, tools]

execute:
  # tools/extension.py runs the lessons instead: it also notices a changed package.
  execute_notebooks: "off"
  stderr_output: show

parse:
  myst_enable_extensions: [amsmath, colon_fence, deflist, dollarmath]

html:
  favicon: book/_static/logo.svg
  home_page_in_navbar: true

sphinx:
  extra_extensions: [sphinx-mathjax-offline]
  local_extensions: {tools.extension: ., tools.live: .}
  recursive_update: true
  config:
    project: Build a Llama
    language: en
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [book.js, fit.js]
    html_show_copyright: false
    html_context: {default_mode: auto}
    html_theme_options:
      logo: {text: Build a Llama, alt_text: Home}
      navbar_persistent: []
      use_download_button: false
      use_fullscreen_button: false
      footer_content_items: [extra-footer.html]
      extra_footer: Build a Llama is free to use under the Apache License 2.0.
      pygments_dark_style: github-dark
      toc_title: On this page
    myst_heading_anchors: 3
    myst_dmath_double_inline: true  # $$ with no blank line around it, as JupyterLab allows
    nb_merge_streams: true
    # A static page shows a widget's HTML. Its live view would need a kernel and a CDN.
    nb_mime_priority_overrides: [[html, application/vnd.jupyter.widget-view+json, null]]
