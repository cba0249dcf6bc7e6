site_name: gradbook
site_description: The memory-hungry steps of LLM training, each derived in plain PyTorch and shipped as a Triton kernel.
site_url: !ENV SITE_URL
copyright: gradbook is under the MIT licence.
extra:
  repository: !ENV [REPOSITORY_URL, ""] # https://HOST/OWNER/NAME, where it is known

nav:
  - Home: index.md
  - Install and quick start: install.md
  - What to set: settings.md
  - Lessons: [] # replaced by the parts of the course, from lessons/
  - Explore:
      - Memory calculator: explore/memory.md
      - Logsumexp, step by step: explore/logsumexp.md
      - The RoPE dial: explore/rope.md
      - Tiles that a mask skips: explore/attention.md
  - Manual:
      - Hugging Face: hugging-face.md
      - LoRA and QLoRA: adapters.md
      - A memory budget: memory.md
      - Packing and replay: packing.md
      - Hybrid models: hybrids.md
      - Attention: attention.md
      - Mixtures of experts: experts.md
      - The optimizer: optimizer.md
      - FP8: fp8.md
      - TRL: trl.md
      - Distillation: distillation.md
      - A model of your own: pretraining.md
      - Models: models.md
      - Several GPUs: several-gpus.md
      - Coming from Liger, fla, torchtitan or PyTorch: migrating.md
      - Numerics and limits: numerics.md
      - Benchmarks: benchmarks.md
      - Commands: commands.md
      - Glossary: glossary.md
  - API:
      - Layers: api/layers.md
      - Attention: api/attention.md
      - The gated delta rule: api/delta-rule.md
      - Experts: api/experts.md
      - Losses: api/losses.md
      - Modules: api/modules.md
      - Optimizer: api/optim.md
      - Backends and integrations: api/integrations.md
      - Your own op: api/your-own-op.md
  - Contributing:
      - Architecture: architecture.md
      - Writing a lesson: writing-lessons.md
      - Building the site: site.md

theme:
  name: material
  custom_dir: website/theme
  font: false
  favicon: assets/logo.svg
  logo: assets/logo.svg
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
  palette:
    - media: "(prefers-color-scheme)"
      primary: custom
      accent: custom
      toggle: { icon: material/circle-half-full, name: Switch to light }
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: { icon: material/white-balance-sunny, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: { icon: material/weather-night, name: Follow the system }

extra_css: [assets/vendor/fonts.css, assets/page.css, assets/lesson.css, assets/explorables.css]
extra_javascript:
  - { path: assets/book.js, type: module }

hooks: [website/hooks.py]
watch: [lessons, results, kernels, reference, website/theme]

plugins:
  - search:
      separator: '[\s\-_,:!=\[\]()"/]+|\.(?!\d)'
  - mkdocstrings:
      custom_templates: website/api
      handlers:
        python:
          paths: [kernels, reference]
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, warn_missing_types: false }
            line_length: 88
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "!^extra_repr$", "!^reset_parameters$"]
            separate_signature: true
            preload_modules: [gradbook_reference]
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - toc: { permalink: true, toc_depth: 2 }
  - pymdownx.arithmatex: { generic: true, inline_syntax: [dollar], block_syntax: [dollar] }
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - pymdownx.tabbed: { alternate_style: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
