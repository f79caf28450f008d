site_name: tunnelkit
site_description: SSH tunnels whose open connections survive a lost link
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # The theme would load it from another site.

# This adds the pages in the repository's root, and makes the navigation from the README's table of pages.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, tunnelkit]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null # The docstrings are plain prose.
            filters: public
            heading_level: 2
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
