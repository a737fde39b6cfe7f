"""Back ends run one graph on one device. They know neither derivatives nor meshes."""
